"""The training loop that every command shares."""

import math
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse, islice
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from nesterov.lab.compare.budget import Budget
from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.descent import Descent, autocast, batch_loss
from nesterov.lab.compare.evaluation import final_weights
from nesterov.lab.compare.optimizer_names import built_in_name
from nesterov.lab.compare.runs import Criterion, Epoch, Run, Settings
from nesterov.lab.errors import TaskError, blaming
from nesterov.lab.task import Task
from nesterov.lab.task.batches import moved
from nesterov.lab.task.feed import Feed
from nesterov.lab.task.seeds import seed_everything, seeded

# Reading a loss makes an accelerator wait, so divergence and progress are looked at only this often.
_STEPS_BETWEEN_CHECKS = 32
_EXPLODED_WEIGHT = 1e6
_BATCHES_FOR_STATISTICS = 20


class _Diverged(Exception):
    pass


@dataclass(frozen=True)
class Trainer:
    """Trains one task. Initial weights and batch order depend on the seed and on nothing else.

    A run keeps the trained model's outputs for the first `kept_outputs` validation examples.
    """

    task: Task
    budget: Budget
    device: torch.device
    kept_outputs: int = 0
    ranks_by_metric: bool = False

    @property
    def steps(self) -> int:
        return self.budget.stops(self.task.train_feed.steps_per_epoch)[-1]

    @property
    def criterion(self) -> Criterion:
        if self.ranks_by_metric and (metric := self.task.metric):
            return Criterion(metric.name, -1 if metric.higher_is_better else 1)
        return Criterion()

    def train(
        self,
        contestant: Contestant,
        settings: Settings,
        seed: int,
        advance: Callable[[float], None],
        steps: int | None = None,
        curve: bool = True,
    ) -> Run:
        """One whole run, with a whole schedule. `advance` is told each further fraction of it that is done."""
        budget = Budget(steps, "steps") if steps else self.budget
        stops = budget.stops(self.task.train_feed.steps_per_epoch, curve)
        descent = self.descent(contestant, settings, seed, stops[-1])
        model, batches = descent.model, self._batches(self.task.train_feed, seed, stops[-1])
        evaluating = partial(final_weights, model, descent.optimizer, partial(self._run_training_batches, model))
        epochs: list[Epoch] = []
        run = Run(settings.lr, seed, epochs, False, self._machine(), None, settings.options, self.criterion.metric_sign)
        seconds = 0.0
        try:
            for stop in stops:
                start, total, size = time.perf_counter(), 0.0, 0
                while stretch := min(stop - descent.steps_taken, _STEPS_BETWEEN_CHECKS):
                    loss, examples = descent.follow(islice(batches, stretch))
                    total, size = total + _finite(loss), size + examples
                    advance(stretch / stops[-1])
                seconds += time.perf_counter() - start
                with seeded(seed), evaluating():
                    val_loss, metric = self._validate(model)
                    if stop == stops[-1]:
                        run = replace(run, outputs=self._outputs(model))
                epochs.append(Epoch(stop, seconds, total / size, _finite(val_loss), metric and _finite(metric)))
        except Exception as error:
            # Some losses and optimizers raise on overflow where others return NaN.
            if not isinstance(error, _Diverged) and not _has_exploded(model):
                place = f"epoch {len(epochs) + 1}" if budget.unit == "epochs" else f"step {descent.steps_taken + 1}"
                where = f"{place} of {contestant.label} at {settings}"
                raise TaskError(f"{where}: {type(error).__name__}: {error}") from error
            return replace(run, diverged=True, outputs=None)
        return run

    def untrained_loss(self, seed: int) -> float:
        with blaming("validating the untrained model"):
            return self._validate(self.model(seed))[0]

    def model(self, seed: int) -> nn.Module:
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

    def descent(self, contestant: Contestant, settings: Settings, seed: int, steps: int) -> Descent:
        is_foreign = not built_in_name(contestant.optimizer)
        ignores_closures = is_foreign and contestant.ignores_closures(self.model(seed=0), settings, self.task)
        return Descent(self.task, self.model(seed), contestant, settings, steps, self.device, ignores_closures)

    @torch.no_grad()
    def _validate(self, model: nn.Module) -> tuple[float, float | None]:
        """The mean loss and metric over the examples."""
        model.eval()
        task, loss, metric, examples = self.task, 0.0, 0.0, 0
        for batch, size in self._batches(task.validation_feed, 0, task.validation_feed.steps_per_epoch):
            with autocast(task, self.device):
                arguments = task.arguments(model, batch)
                loss += task.loss_function(*arguments).item() * size
                metric += float(task.metric.function(*arguments)) * size if task.metric else 0
            examples += size
        return loss / examples, metric / examples if task.metric else None

    def _run_training_batches(self, model: nn.Module) -> None:
        for batch, _ in self._batches(self.task.train_feed, 0, _BATCHES_FOR_STATISTICS):
            batch_loss(self.task, model, batch, self.device)

    @torch.no_grad()
    def _outputs(self, model: nn.Module) -> list[Any] | None:
        if not self.kept_outputs:
            return None
        inputs, _ = self.task.validation_feed.fetch(torch.arange(self.kept_outputs))
        return list(model(inputs.to(self.device)).cpu().double().round(decimals=2).tolist())

    def _batches(self, feed: Feed, seed: int, steps: int) -> Iterator[tuple[Any, int]]:
        return ((moved(batch, self.device), size) for batch, size in feed.batches(seed, steps))

    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} {self.device.type}"

    def _machine(self) -> str:
        threads = "" if self.device.type == "cuda" else f", threads: {torch.get_num_threads()}"
        return f"{self.hardware()}{threads}, torch {torch.__version__}"


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise _Diverged
    return loss


def _has_exploded(model: nn.Module) -> bool:
    return not all((weights.abs() < _EXPLODED_WEIGHT).all() for weights in model.parameters())
