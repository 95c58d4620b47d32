import sys

import pytest

from nesterov.lab.compare.sources import read_sources
from nesterov.lab.compare.task_file import open_task


@pytest.mark.parametrize(
    ("old", "new", "place", "cause"),
    [
        ("def model():", "def model(:", ":8:", "def model(:"),
        ("import torch\n", "import no_such_package\n", ":1:", "No module named 'no_such_package'"),
        ("nn.Linear(4, 8)", "nn.Linaer(4, 8)", ":9:", "has no attribute 'Linaer'"),
        ("batch_size", "batchsize", ":11:", "unexpected keyword argument 'batchsize'"),
        ("model=model", "model=model()", ":11:", "each run needs a new one"),
        ("nn.MSELoss()", "nn.MSELoss", ":11:", "loss must be a function"),
        ("y[:64]", "y[:60]", ":11:", "train has 64 inputs but 60 targets"),
        ("x[64:], y[64:]", "x[96:], y[96:]", ":11:", "validation is empty"),
        ("(x[:64], y[:64])", "torch.utils.data.DataLoader(x)", ":11:", "leave out batch_size"),
        ("(x[:64], y[:64])", "torch.utils.data.TensorDataset(x)", ":11:", "one input and one target"),
        ("nn.MSELoss()", "lambda output: output", ":", "the loss, given train targets"),
        ("(x[:64], y[:64])", "x", ":11:", "train must be a tuple or dict of tensors"),
        ("batch_size=8", "warmup=100", ":11:", "warmup must be a fraction"),
        ("batch_size=8", "decay='step'", ":11:", "decay must be 'linear' or 'cosine'"),
        ("batch_size=8", "autocast=torch.half", ":11:", "autocast must be torch.bfloat16"),
        ("batch_size=8", "metric=max", ":11:", "metric must be a Metric"),
        ("batch_size=8", "batch_loss=max", ":11:", "give either loss"),
        ("task =", "job =", ":", "to the name `task`"),
        ("return nn", "nn", ":", "must return a torch.nn.Module, not NoneType"),
        ("model=model", "model=lambda shared=model(): shared", ":", "a new model on each call"),
        ("nn.Linear(4, 8)", "nn.Linear(5, 8)", ":", "the model, given train inputs of shape (8, 4)"),
        ("nn.MSELoss()", "nn.MSELoss(reduction='none')", ":", "scalar tensor"),
        ("y = x", "y = torch.nan * x", ":", "the train loss is nan before any training"),
    ],
)
def test_a_mistake_is_traced_to_the_file(command, task_file, tmp_path, old, new, place, cause):
    path = task_file(old, new)
    printed = command("compare", path, "--optimizers", "sgd", "--out", tmp_path / "out", status=1)
    assert printed.startswith(f"nesterov: {path}{place} ")
    assert cause in printed
    assert not (tmp_path / "out").exists()


def test_an_error_in_mid_training_is_not_taken_for_divergence(command, task_file, tmp_path):
    path = task_file(
        "nn.MSELoss(), batch_size=8", "lambda a, b: (a - b).view(10 if a.requires_grad else -1).norm(), batch_size=10"
    )
    printed = command("compare", path, "--optimizers", "sgd", "--out", tmp_path, status=1)
    assert f"{path}:11: epoch 1 of SGD at lr 0.0001: RuntimeError" in printed


def digest(path):
    with open_task(path):
        return read_sources(path, [])


def test_a_file_saved_on_windows_is_the_same_task(task_file):
    path = task_file()
    before = digest(path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert digest(path) == before


def test_a_module_beside_the_task_can_be_imported_and_is_part_of_it(task_file, tmp_path):
    path = task_file("import torch\n", "import torch, neighbour\n")
    digests = set()
    for width in (8, 16):
        (tmp_path / "neighbour.py").write_text(f"WIDTH = {width}")
        digests.add(digest(path).modules["neighbour"])
        del sys.modules["neighbour"]
    assert len(digests) == 2
