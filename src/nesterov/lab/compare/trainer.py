"""The training loop that every command shares."""

import hashlib
import math
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nesterov.lab.compare.budget import Budget
from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.descent import Descent, autocast, batch_loss
from nesterov.lab.compare.evaluation import final_weights
from nesterov.lab.compare.manifest import FirstBatch
from nesterov.lab.compare.optimizer_names import built_in_name
from nesterov.lab.compare.runs import Criterion, Epoch, Run, Settings
from nesterov.lab.errors import LabError, TaskError, blaming
from nesterov.lab.task import Task
from nesterov.lab.task.batches import describe, moved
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
        descent = self._descent(contestant, settings, seed, stops[-1])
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
            return self._validate(self._model(seed))[0]

    def check_task(self) -> None:
        """Try the model and the loss on one batch, so that a mistake shows before any run starts."""
        model = self._model(seed=0)
        if _stateful_parts(model) & _stateful_parts(self._model(seed=0)):
            raise TaskError("model() must build a new model on each call, or one run would continue another")
        for name, feed in (("train", self.task.train_feed), ("validation", self.task.validation_feed)):
            batch = moved(feed.first(), self.device)
            given = f"batch_loss, given a {name} batch of {describe(batch)}"
            with autocast(self.task, self.device):
                arguments = model, batch
                if self.task.loss is not None:
                    with blaming(f"the model, given {name} inputs of {describe(batch[0])}"):
                        arguments = self.task.arguments(model, batch)
                    given = f"the loss, given {name} targets of {describe(batch[1])}"
                with blaming(given):
                    loss = self.task.loss_function(*arguments)
            if not isinstance(loss, Tensor) or loss.ndim != 0 or not loss.requires_grad:
                raise TaskError("loss must return a scalar tensor that depends on the model's parameters")
            if not loss.isfinite():
                raise TaskError(f"the {name} loss is {loss.item()} before any training; look for NaN in the data")
            with blaming("the backward pass"):
                loss.backward()
        if metric := self.task.metric:
            with blaming("the metric, which must return one number"), torch.no_grad(), autocast(self.task, self.device):
                if not math.isfinite(metric.function(*self.task.arguments(model.eval(), batch))):
                    raise ValueError("it is not finite before any training")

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
        first = contestant.first_settings
        ends = [{name: span.at(share) for name, span in contestant.ranges.items()} for share in (0.01, 0.99)]
        try:
            for options in ends if contestant.ranges else [{}]:
                descent = self._descent(contestant, Settings(first.lr, options), seed=0, steps=1)
                descent.follow([(moved(self.task.train_feed.first(), self.device), 1)])
        except Exception as error:
            raise LabError(f"{contestant.label} cannot train this model: {error}") from error

    def _try_first_batch(self) -> FirstBatch:
        model = self._model(seed=0).train()
        loss = batch_loss(self.task, model, moved(self.task.train_feed.first(), self.device), self.device)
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

    def _descent(self, contestant: Contestant, settings: Settings, seed: int, steps: int) -> Descent:
        is_foreign = not built_in_name(contestant.optimizer)
        ignores_closures = is_foreign and contestant.ignores_closures(self._model(seed=0), settings, self.task)
        return Descent(self.task, self._model(seed), contestant, settings, steps, self.device, ignores_closures)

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

    def _hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} {self.device.type}"

    def _machine(self) -> str:
        threads = "" if self.device.type == "cuda" else f", threads: {torch.get_num_threads()}"
        return f"{self._hardware()}{threads}, torch {torch.__version__}"


def _stateful_parts(model: nn.Module) -> set[object]:
    return {*model.parameters(), *(module for module in model.modules() if any(True for _ in module.buffers(False)))}


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise _Diverged
    return loss


def _has_exploded(model: nn.Module) -> bool:
    return not all((weights.abs() < _EXPLODED_WEIGHT).all() for weights in model.parameters())
