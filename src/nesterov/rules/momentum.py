"""Gradient descent with classical or Nesterov momentum. Equation numbers are those of Dozat (2016)."""

from dataclasses import dataclass
from typing import Any

from .base import Array, Clock, Hyper, Moment, Rule, State, classical_step, decaying_mean, nesterov_step


@dataclass(frozen=True, kw_only=True)
class Momentum(Rule):
    """The variants differ in what the buffer sums, which shows as soon as the learning rate changes."""

    has_momentum: bool = True
    nesterov: bool = False

    variants = ("torch", "optax", "keras", "sutskever", "paper")
    counts_steps = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return (Moment("momentum_buffer", signed=True),) if self.has_momentum else ()

    @property
    def tracks_product(self) -> bool:
        return self.has_momentum and self.variant == "paper"

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        if not self.has_momentum:
            return h.lr * g, {}
        m, mu = state["momentum_buffer"], clock.mu
        if self.variant == "paper":  # a mean of gradients: equations 7, 8 and 13
            m = decaying_mean(m, g, mu)
            step = nesterov_step(m, g, h.lr, clock) if self.nesterov else classical_step(m, h.lr, clock)
        elif self.variant == "sutskever":  # a sum of steps: equations 1, 2, 10 and 11
            m = mu * m + h.lr * g
            step = clock.mu_next * m + h.lr * g if self.nesterov else m
        elif self.variant == "keras":  # a velocity
            m = mu * m - h.lr * g
            step = h.lr * g - mu * m if self.nesterov else -m
        else:  # a sum of gradients, of which torch dampens all but the first
            damped = (1 - xp.where(clock.t > 1, h.dampening, 0.0)) * g if self.variant == "torch" else g
            m = mu * m + damped
            step = h.lr * (g + mu * m if self.nesterov else m)
        return step, {"momentum_buffer": m}


def look_ahead(weight: Array, m: Array, mu: Array) -> Array:
    """Where Nesterov's method takes its gradient: equation 4."""
    return weight - mu * m
