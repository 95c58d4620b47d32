"""An optimizer as it enters a comparison: a class, its options and the rates to try."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

import nesterov.torch
from nesterov.lab.compare.evaluation import set_mode
from nesterov.lab.compare.ranges import Range, defaults_of, filled
from nesterov.lab.compare.runs import Settings
from nesterov.lab.task import Task

TaskSchedule = Literal["full", "warmup", "none"]


class Stepper(Protocol):
    """What the trainer asks of an optimizer. A closure serves them all, LBFGS, NAG and EGD included."""

    param_groups: list[dict[str, Any]]

    def zero_grad(self) -> None: ...

    def step(self, closure: Callable[[], Any] = ...) -> Any: ...


@dataclass(frozen=True)
class Contestant:
    """`name` is how code refers to the class.

    `rates` is the range of learning rates to search; equal ends fix the rate. A range that the user did not
    choose `may_widen`. `ranges` are the other options to search, and `task_schedule` is how much of the task's
    warm-up and decay applies.
    """

    label: str
    optimizer: type
    name: str
    options: dict[str, Any]
    rates: tuple[float, float]
    may_widen: bool = False
    ranges: dict[str, Range] = field(default_factory=dict)
    task_schedule: TaskSchedule = "full"

    @property
    def searches_rate(self) -> bool:
        return self.rates[0] < self.rates[1]

    @property
    def tuned(self) -> bool:
        return self.searches_rate or bool(self.ranges)

    @property
    def first_settings(self) -> Settings:
        return Settings(self.rates[0], {name: span.at(0.5) for name, span in self.ranges.items()})

    @property
    def clips_itself(self) -> bool:
        return issubclass(self.optimizer, nesterov.torch.FusedOptimizer)

    @property
    def definition(self) -> str:
        """Everything that decides this contestant's results, as text that can be stored and compared."""
        rates = self.rates if self.searches_rate else self.rates[0]
        return f"{self.name}({keywords({'lr': rates, **self.options})})"

    def build(self, model: nn.Module, settings: Settings, task: Task) -> Stepper:
        arguments = self._arguments(settings, task)
        if self.optimizer is torch.optim.Muon:
            return _MuonBesideAdamW(model, task.parameter_groups(model), arguments)
        weights = task.parameter_groups(model) if self._takes_groups(task) else model.parameters()
        optimizer: Stepper = self.optimizer(model if self._takes_model else weights, **arguments)
        return optimizer

    def ignores_closures(self, spare_model: nn.Module, settings: Settings, task: Task) -> bool:
        """Whether `step` lacks a closure or never calls it, as in many hand-written classes."""
        calls = []

        def closure() -> None:
            calls.append(True)

        # With no gradients, or with an argument too many, the step may well fail.
        with suppress(Exception):
            optimizer = self.build(spare_model, settings, task)
            set_mode(optimizer, "train")
            optimizer.step(closure)
        return not calls

    def code(self, settings: Settings, task: Task) -> str:
        """Python that does what `build` does."""
        name, arguments = self.name, keywords(self._arguments(settings, task))
        weights = "task.parameter_groups(model)" if self._takes_groups(task) else "model.parameters()"
        if self.optimizer is torch.optim.Muon:
            groups = weights if task.no_decay else "[{'params': model.parameters()}]"
            matrices, others = (
                f"[g | {{'params': [p for p in g['params'] if p.ndim {test} 2]}} for g in {groups}]"
                for test in ("==", "!=")
            )
            return f"optimizers = [{name}({matrices}, {arguments}), torch.optim.AdamW({others}, lr={settings.lr})]"
        return f"optimizer = {name}({'model' if self._takes_model else weights}, {arguments})"

    def _arguments(self, settings: Settings, task: Task) -> dict[str, Any]:
        clipping = {"max_grad_norm": task.max_grad_norm} if task.max_grad_norm and self.clips_itself else {}
        return {"lr": settings.lr} | clipping | filled(self.options, settings.options)

    def _takes_groups(self, task: Task) -> bool:
        return task.no_decay is not None and "weight_decay" in defaults_of(self.optimizer) | self.options

    @property
    def _takes_model(self) -> bool:
        return issubclass(self.optimizer, nesterov.torch.Muon)


def keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


class _MuonBesideAdamW:
    """torch's Muon takes only matrices, and its documentation leaves the other parameters to AdamW."""

    def __init__(self, model: nn.Module, groups: list[dict[str, Any]], arguments: dict[str, Any]) -> None:
        def only(matrices: bool) -> list[dict[str, Any]]:
            return [group | {"params": [p for p in group["params"] if (p.ndim == 2) == matrices]} for group in groups]

        self.zero_grad = model.zero_grad
        self.muon = torch.optim.Muon(only(matrices=True), **arguments)
        self.adamw = torch.optim.AdamW(only(matrices=False), lr=arguments["lr"])
        self.param_groups = self.muon.param_groups + self.adamw.param_groups

    def step(self, closure: Callable[[], Tensor] | None = None) -> Any:
        loss = self.muon.step(closure)
        self.adamw.step()
        return loss
