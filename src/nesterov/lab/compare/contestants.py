"""An optimizer as it enters a comparison: a class, its options and the rates to try."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

import nesterov.torch


class Stepper(Protocol):
    """What the trainer asks of an optimizer. A closure serves them all, LBFGS, NAG and EGD included."""

    def zero_grad(self) -> None: ...

    def step(self, closure: Callable[[], Any] = ...) -> Any: ...


@dataclass(frozen=True)
class Contestant:
    """`name` is how code refers to the class.

    `rates` is the range of learning rates to search; equal ends fix the rate. A range that the user did not
    choose `may_widen`.
    """

    label: str
    optimizer: type[Any]
    name: str
    options: dict[str, Any]
    rates: tuple[float, float]
    may_widen: bool = False

    @property
    def tuned(self) -> bool:
        return self.rates[0] < self.rates[1]

    @property
    def definition(self) -> str:
        """Everything that decides this contestant's results, as text that can be stored and compared."""
        rates = self.rates if self.tuned else self.rates[0]
        return f"{self.name}({keywords({'lr': rates, **self.options})})"

    def build(self, model: nn.Module, lr: float) -> Stepper:
        if self.optimizer is torch.optim.Muon:
            return _MuonBesideAdamW(model, lr, self.options)
        optimizer: Stepper = self.optimizer(model if self._takes_model else model.parameters(), lr=lr, **self.options)
        return optimizer

    def ignores_closures(self, spare_model: nn.Module, lr: float) -> bool:
        """Whether `step` lacks a closure or never calls it, as in many hand-written classes."""
        calls = []

        def closure() -> None:
            calls.append(True)

        # With no gradients, or with an argument too many, the step may well fail.
        with suppress(Exception):
            self.build(spare_model, lr).step(closure)
        return not calls

    def code(self, lr: float) -> str:
        """Python that does what `build` does."""
        name, arguments = self.name, keywords({"lr": lr, **self.options})
        if self.optimizer is torch.optim.Muon:
            return (
                f"optimizers = [{name}([p for p in model.parameters() if p.ndim == 2], {arguments}), "
                f"torch.optim.AdamW([{{'params': [p for p in model.parameters() if p.ndim != 2]}}], lr={lr})]"
            )
        return f"optimizer = {name}({'model' if self._takes_model else 'model.parameters()'}, {arguments})"

    @property
    def _takes_model(self) -> bool:
        return issubclass(self.optimizer, nesterov.torch.Muon)


def keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


class _MuonBesideAdamW:
    """torch's Muon takes only matrices, and its documentation leaves the other parameters to AdamW."""

    def __init__(self, model: nn.Module, lr: float, options: dict[str, Any]) -> None:
        self.zero_grad = model.zero_grad
        self.muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=lr, **options)
        self.adamw = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.ndim != 2]}], lr=lr)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Any:
        loss = self.muon.step(closure)
        self.adamw.step()
        return loss
