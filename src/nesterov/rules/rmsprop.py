"""RMSprop."""

from dataclasses import dataclass
from typing import Any

from .base import Array, Clock, Hyper, Moment, Rule, State, decaying_mean, decaying_square


@dataclass(frozen=True, kw_only=True)
class RMSprop(Rule):
    centered: bool = False
    has_momentum: bool = False

    variants = ("torch", "keras", "optax", "paper")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variant == "paper" and (self.centered or self.has_momentum):
            raise ValueError("the paper's RMSprop has no momentum and is not centered")

    @property
    def moments(self) -> tuple[Moment, ...]:
        # The variance is a difference of two means, which cancels the few bits that 16-bit storage has.
        moments = [Moment("square_avg", signed=False, min_bits=32 if self.centered else 8)]
        if self.has_momentum:
            moments.append(Moment("momentum_buffer", signed=True))
        if self.centered:
            moments.append(Moment("grad_avg", signed=True, min_bits=32))
        return tuple(moments)

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        n = decaying_square(state["square_avg"], g, h.nu)
        new = {"square_avg": n}
        if self.centered:
            mean = new["grad_avg"] = decaying_mean(state["grad_avg"], g, h.nu)
            n = xp.maximum(n - mean * mean, 0.0)  # rounding can take a variance below zero

        if self.variant == "torch":
            direction = g / (xp.sqrt(n) + h.eps)
        elif self.variant == "paper":
            direction = g / (xp.sqrt(n) * (1 / (1 - h.nu**clock.t)) ** 0.5 + h.eps)
        else:
            direction = g / xp.sqrt(n + h.eps)

        if not self.has_momentum:
            return h.lr * direction, new
        lr_inside = self.variant != "torch"
        m = clock.mu * state["momentum_buffer"] + (h.lr * direction if lr_inside else direction)
        return m if lr_inside else h.lr * m, {**new, "momentum_buffer": m}
