"""Adam and Adamax, and with `nesterov=True` Nadam and NAdamax."""

from dataclasses import dataclass
from typing import Any

from nesterov.schedules import warmup_momentum

from .base import (
    Array,
    Clock,
    Hyper,
    Moment,
    Rule,
    State,
    classical_step,
    decaying_mean,
    decaying_square,
    nesterov_mean,
    nesterov_step,
)

NADAM_VARIANTS = ("torch", "keras", "optax", "paper", "algoperf")


@dataclass(frozen=True, kw_only=True)
class MeanMomentum(Rule):
    """The numerator that these rules share: a bias-corrected mean of gradients."""

    nesterov: bool = False

    @property
    def tracks_product(self) -> bool:
        return self.scheduled or (self.nesterov and self.variant in ("torch", "keras", "paper"))

    def momentum(self, h: Hyper, t: Array) -> Array:
        if self.nesterov and self.variant in ("torch", "keras"):
            return warmup_momentum(t, h.beta, h.momentum_decay if self.variant == "torch" else 1.0)
        return h.beta

    def numerator(self, g: Array, m: Array, h: Hyper, clock: Clock) -> tuple[Array, Array]:
        """Return the step before it is normalised, and the new mean."""
        if not self.nesterov:
            m = decaying_mean(m, g, clock.mu)
            return classical_step(m, h.lr, clock), m
        if self.variant == "algoperf":  # one bias correction for both terms
            m = decaying_mean(m, g, clock.mu)
            return classical_step(nesterov_mean(m, g, clock), h.lr, clock), m
        m = decaying_mean(m, g, clock.mu if self.variant == "paper" else h.beta)
        return nesterov_step(m, g, h.lr, clock), m


@dataclass(frozen=True, kw_only=True)
class Adam(MeanMomentum):
    amsgrad: bool = False

    @property
    def variants(self) -> tuple[str, ...]:
        return NADAM_VARIANTS if self.nesterov else ("torch", "keras", "optax", "paper")

    @property
    def moments(self) -> tuple[Moment, ...]:
        means = (Moment("exp_avg", signed=True), Moment("exp_avg_sq", signed=False))
        # A running maximum would collect the peaks of 8-bit rounding noise.
        return (*means, Moment("max_exp_avg_sq", signed=False, min_bits=16)) if self.amsgrad else means

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        step, m = self.numerator(g, state["exp_avg"], h, clock)
        n = decaying_square(state["exp_avg_sq"], g, h.nu)
        new = {"exp_avg": m, "exp_avg_sq": n}

        unbias, eps = 1 / (1 - h.nu**clock.t), h.eps
        if self.nesterov and self.variant == "paper":
            unbias = h.nu * unbias
        if not self.nesterov and self.variant == "keras":
            eps = eps * unbias**0.5
        if self.amsgrad:
            if self.variant == "optax":  # the maximum is taken after the bias correction
                n, unbias = unbias * n, 1.0
            n = new["max_exp_avg_sq"] = xp.maximum(state["max_exp_avg_sq"], n)
        return step / (xp.sqrt(n) * unbias**0.5 + eps), new


@dataclass(frozen=True, kw_only=True)
class Adamax(MeanMomentum):
    moments = (Moment("exp_avg", signed=True), Moment("exp_inf", signed=False))

    @property
    def variants(self) -> tuple[str, ...]:
        return NADAM_VARIANTS if self.nesterov else ("torch", "keras", "optax")

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        step, m = self.numerator(g, state["exp_avg"], h, clock)
        eps_outside = self.nesterov or self.variant == "keras"
        u = xp.maximum(h.nu * state["exp_inf"], abs(g) if eps_outside else abs(g) + h.eps)
        return step / (u + h.eps if eps_outside else u), {"exp_avg": m, "exp_inf": u}
