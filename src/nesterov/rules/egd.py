"""Equilibrated gradient descent (Dauphin, de Vries and Bengio, 2015)."""

from dataclasses import dataclass
from typing import Any

from .base import Array, Clock, Hyper, Moment, State
from .momentum import Momentum


@dataclass(frozen=True, kw_only=True)
class Equilibrated(Momentum):
    """The momentum of Dozat (2016), divided by the norm of each row of the Hessian.

    `curvature` is the mean of (H·z)² over random z. It is measured outside the rule, which only reads it.
    """

    variant: str = "paper"

    variants = ("paper",)  # type: ignore[assignment]
    counts_steps = True

    @property
    def moments(self) -> tuple[Moment, ...]:
        # The k-th probe moves the mean by one part in k, which 16 bits would soon round away.
        return *super().moments, Moment("curvature", signed=False, min_bits=32)

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        step, moments = super().update(xp, g, state, h, clock)
        return step / (xp.sqrt(state["curvature"]) + h.eps), {**state, **moments}
