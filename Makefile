# Each target sets up what it needs in .venv. The GPU targets use the active Python, for the sake of its CUDA build.
PYTHON ?= python3
BIN := .venv/bin
STACKS := PATH="$(CURDIR)/.venv-stacks/bin:$$PATH" DS_ACCELERATOR=cpu
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: reproduce test lint docs benchmark test-gpu benchmark-gpu test-tensorflow test-stacks benchmark-offload test-install test-platforms

reproduce: .venv/lab
	$(BIN)/nesterov reproduce $(ARGS)

test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --dist loadgroup $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: .venv/dev
	$(BIN)/mkdocs build --strict --quiet

benchmark: .venv/dev
	$(BIN)/python $(INSTALL) bitsandbytes heavyball
	$(BIN)/python benchmarks/run.py $(ARGS)

test-gpu:
	$(PYTHON) -m pytest --quiet --gpu --numprocesses 8 --dist loadgroup tests/torch_front tests/kernels $(ARGS)

benchmark-gpu:
	$(PYTHON) benchmarks/run.py gpu

test-tensorflow:
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/python $(INSTALL) --editable ".[keras]" tensorflow-cpu pytest
	KERAS_BACKEND=tensorflow .venv-tensorflow/bin/pytest --quiet tests/tensorflow_front \
		tests/keras_front \
		--ignore tests/keras_front/test_keras_back_ends.py --ignore tests/keras_front/test_keras_on_torch.py

test-stacks: .venv-stacks/ready
	$(STACKS) pytest --quiet tests/stacks $(ARGS)

benchmark-offload: .venv-stacks/ready
	$(STACKS) python benchmarks/offload.py

test-install: .venv/dev
	$(BIN)/python tests/installs.py

test-platforms: .venv/dev
	$(BIN)/python tests/platforms/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/lab: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[lab]"
	touch $@

# Only timm's NAdamW is used, as an oracle, so its torchvision is left out.
.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[lab,scipy,optax,keras,dev]"
	$(BIN)/python $(INSTALL) --no-deps timm
	touch $@

# DeepSpeed changes what Accelerate and Lightning do once it is installed, so it has an environment of its own.
.venv-stacks/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-stacks
	.venv-stacks/bin/python $(INSTALL) --editable ".[huggingface,lightning,optax]" deepspeed flax \
		"jsonargparse[signatures]" ninja orbax-checkpoint peft pytest skorch stable-baselines3
	touch $@
