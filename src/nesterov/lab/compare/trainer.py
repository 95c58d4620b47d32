"""The training loop that every command shares."""

import hashlib
import math
import platform
import random
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nesterov.lab.compare.contestants import Contestant, Stepper
from nesterov.lab.compare.manifest import FirstBatch
from nesterov.lab.compare.optimizer_names import built_in_name
from nesterov.lab.compare.runs import Epoch, Run
from nesterov.lab.errors import LabError, TaskError, blaming
from nesterov.lab.task import Examples, Task, count, fetch
from nesterov.torch import EGD, FusedOptimizer

# Reading a loss makes an accelerator wait, so divergence and progress are looked at only this often.
_STEPS_BETWEEN_CHECKS = 32
_EXPLODED_WEIGHT = 1e6


class _Diverged(Exception):
    pass


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@dataclass(frozen=True)
class Trainer:
    """Trains one task. Initial weights and batch order depend on the seed and on nothing else.

    A run keeps the trained model's outputs for the first `kept_outputs` validation examples.
    """

    task: Task
    epochs: int
    device: torch.device
    kept_outputs: int = 0

    def train(self, contestant: Contestant, lr: float, seed: int, advance: Callable[[float], None]) -> Run:
        """One whole run. `advance` is told each further fraction of it that is done."""
        ignores_closures = self._ignores_closures(contestant, lr)
        model = self._model(seed)
        optimizer = contestant.build(model, lr)
        # The order has a generator of its own because dropout and some optimizers draw from the global one.
        shuffler = torch.Generator().manual_seed(seed)
        size = count(self.task.train)
        epochs: list[Epoch] = []
        steps, seconds = 0, 0.0
        try:
            for _ in range(self.epochs):
                start = time.perf_counter()
                batches = torch.randperm(size, generator=shuffler).split(self.task.batch_size)
                total = 0.0
                for first in range(0, len(batches), _STEPS_BETWEEN_CHECKS):
                    stretch = batches[first : first + _STEPS_BETWEEN_CHECKS]
                    total += _finite(self._descend(model, optimizer, stretch, ignores_closures))
                    advance(len(stretch) / len(batches) / self.epochs)
                steps, seconds = steps + len(batches), seconds + time.perf_counter() - start
                with _final_weights(optimizer):
                    val_loss = _finite(self._validate(model))
                epochs.append(Epoch(steps, seconds, total / size, val_loss))
        except Exception as error:
            # Some losses and optimizers raise on overflow where others return NaN.
            if not isinstance(error, _Diverged) and not _has_exploded(model):
                where = f"epoch {len(epochs) + 1} of {contestant.label} at lr {lr:g}"
                raise TaskError(f"{where}: {type(error).__name__}: {error}") from error
            return Run(lr, seed, epochs, diverged=True, machine=self._machine())
        with _final_weights(optimizer):
            return Run(lr, seed, epochs, diverged=False, machine=self._machine(), outputs=self._outputs(model))

    def check_task(self) -> None:
        """Try the model and the loss on one batch, so that a mistake shows before any run starts."""
        model = self._model(seed=0)
        if _stateful_parts(model) & _stateful_parts(self._model(seed=0)):
            raise TaskError("model() must build a new model on each call, or one run would continue another")
        for name, examples in (("train", self.task.train), ("validation", self.task.validation)):
            inputs, targets = self._batch(examples, self._first(examples))
            with blaming(f"the model, given {name} inputs of {_kind(inputs)}"):
                outputs = model(inputs)
            with blaming(f"the loss, given {name} targets of {_kind(targets)}"):
                loss = self.task.loss(outputs, targets)
            if not isinstance(loss, Tensor) or loss.ndim != 0 or not loss.requires_grad:
                raise TaskError("loss must return a scalar tensor that depends on the model's parameters")
            if not loss.isfinite():
                raise TaskError(f"the {name} loss is {loss.item()} before any training; look for NaN in the data")
            with blaming("the backward pass"):
                loss.backward()

    def shapes_digest(self) -> str:
        """Shows a change of architecture that came from outside the code, such as a configuration file."""
        shapes = [tuple(weights.shape) for weights in filterfalse(is_lazy, self._model(seed=0).parameters())]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]

    def first_batch(self) -> FirstBatch | None:
        """How the untrained model behaves, unless the task draws on randomness that no seed fixes."""
        first, again = self._try_first_batch(), self._try_first_batch()
        return None if first.contradicts(again) else first

    def warm_up(self, contestant: Contestant) -> None:
        """Take one step, which checks the contestant's options and keeps compilation out of the timings."""
        ignores_closures = self._ignores_closures(contestant, contestant.rates[0])
        model = self._model(seed=0)
        try:
            optimizer = contestant.build(model, contestant.rates[0])
            self._descend(model, optimizer, [self._first(self.task.train)], ignores_closures)
        except Exception as error:
            raise LabError(f"{contestant.label} cannot train this model: {error}") from error

    def _try_first_batch(self) -> FirstBatch:
        model = self._model(seed=0).train()
        inputs, targets = self._batch(self.task.train, self._first(self.task.train))
        loss = self.task.loss(model(inputs), targets)
        loss.backward()
        gradients = [weights.grad for weights in model.parameters() if weights.grad is not None]
        size = sum(gradient.cpu().abs().double().sum().item() for gradient in gradients)
        return FirstBatch(self._hardware(), loss.item(), size)

    def _model(self, seed: int) -> nn.Module:
        seed_everything(seed)
        with blaming("model()"):
            model = self.task.model()
        if not isinstance(model, nn.Module):
            raise TaskError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
        # New tensors may still lie on old memory, as pretrained weights do, and a run would write to it.
        for weights in filterfalse(is_lazy, model.parameters()):
            weights.data = weights.data.clone()
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer if is_lazy(buffer) else buffer.clone())
        return model.to(self.device)

    def _ignores_closures(self, contestant: Contestant, lr: float) -> bool:
        return not built_in_name(contestant.optimizer) and contestant.ignores_closures(self._model(seed=0), lr)

    def _descend(
        self, model: nn.Module, optimizer: Stepper, batches: Iterable[Tensor], ignores_closures: bool
    ) -> float:
        """Step once on each batch; return the loss summed over the examples."""
        losses: dict[int, tuple[Tensor, int]] = {}

        def closure(step: int, inputs: Tensor, targets: Tensor) -> Tensor:
            # A hand-written step may call this under no_grad, and may not return the loss.
            with torch.enable_grad():
                optimizer.zero_grad()
                loss = self.task.loss(model(inputs), targets)
                # EGD differentiates the loss itself, twice.
                if not isinstance(optimizer, EGD):
                    loss.backward()
            losses.setdefault(step, (loss.detach(), len(inputs)))
            return loss

        model.train()
        for step, indices in enumerate(batches):
            evaluate = partial(closure, step, *self._batch(self.task.train, indices))
            if ignores_closures:
                evaluate()
                optimizer.step()
            else:
                optimizer.step(evaluate)
        return sum(loss.item() * size for loss, size in losses.values())

    @torch.no_grad()
    def _validate(self, model: nn.Module) -> float:
        model.eval()
        indices = torch.arange(count(self.task.validation))
        total = 0.0
        for part in indices.split(self.task.batch_size):
            inputs, targets = self._batch(self.task.validation, part)
            total += self.task.loss(model(inputs), targets).item() * len(part)
        return total / len(indices)

    @torch.no_grad()
    def _outputs(self, model: nn.Module) -> list[Any] | None:
        if not self.kept_outputs:
            return None
        inputs, _ = self._batch(self.task.validation, torch.arange(self.kept_outputs))
        return list(model(inputs).cpu().double().round(decimals=2).tolist())

    def _batch(self, examples: Examples, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = fetch(examples, indices)
        return inputs.to(self.device), targets.to(self.device)

    def _first(self, examples: Examples) -> Tensor:
        return torch.arange(min(count(examples), self.task.batch_size))

    def _hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} {self.device.type}"

    def _machine(self) -> str:
        threads = "" if self.device.type == "cuda" else f", threads: {torch.get_num_threads()}"
        return f"{self._hardware()}{threads}, torch {torch.__version__}"


def _stateful_parts(model: nn.Module) -> set[object]:
    return {*model.parameters(), *(module for module in model.modules() if any(True for _ in module.buffers(False)))}


def _final_weights(optimizer: Stepper) -> AbstractContextManager[None]:
    """Whoever asks for an average would evaluate it."""
    if isinstance(optimizer, FusedOptimizer) and optimizer.defaults.get("ema_decay") is not None:
        return optimizer.averaged_weights()
    return nullcontext()


def _kind(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)} and {tensor.dtype}"


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise _Diverged
    return loss


def _has_exploded(model: nn.Module) -> bool:
    return not all((weights.abs() < _EXPLODED_WEIGHT).all() for weights in model.parameters())
