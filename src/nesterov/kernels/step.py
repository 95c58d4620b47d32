"""The programs that back ends run: a whole optimizer step over one tensor, and its gradient's norm."""

from dataclasses import dataclass
from typing import Any

from nesterov.rules import Array, Clock, Hyper, Rule, State, stages
from nesterov.rules.momentum import look_ahead

from . import storage
from .dither import dither


@dataclass(frozen=True)
class Step:
    """Read, scale the gradient, apply the rule, decay, average, round and write.

    The inputs are `weight`, `grad`, the rule's moments, `step`, `ordinal` (the tensor's number in its
    optimizer), the fields of `Hyper`, and what the rule needs of `mu_product`, `mu` and `mu_next`. These
    switch a stage on by being there: `grad_factor` (NaN skips the step), `correction`, `ema` and each
    moment's scale.
    """

    rule: Rule
    decoupled: bool = False
    maximize: bool = False
    stochastic: bool = True
    looks_ahead: bool = False  # the gradient was taken at the point ahead, so the L2 penalty is too

    def __call__(self, xp: Any, stored: State) -> dict[str, Array]:
        h = Hyper(*[stored[name] for name in Hyper._fields])
        clock = self._clock(xp, stored, h)
        weight = storage.read_weight(xp, stored)
        state = {m.name: storage.read_moment(xp, m.name, stored, weight.dtype) for m in self.rule.moments}
        new = {"step": clock.t, "mu_product": clock.product}

        g = xp.astype(stored["grad"], weight.dtype)
        if "grad_factor" in stored:
            factor = stored["grad_factor"]
            new["proceed"] = _is_number(factor)
            g = (-factor if self.maximize else factor) * g
        elif self.maximize:
            g = -g
        if not self.decoupled:
            at = look_ahead(weight, state["momentum_buffer"], clock.mu) if self.looks_ahead else weight
            g = stages.with_l2_penalty(g, at, h)

        change, moments = self.rule.update(xp, g, state, h, clock)
        weight = weight - (stages.with_decoupled_decay(change, weight, h) if self.decoupled else change)
        if "ema" in stored:
            new["ema"] = stages.averaged(stored["ema"], weight, h)

        noise = None
        if self.stochastic and "index" in stored:
            noise = dither(xp, clock.t, stored["ordinal"], stored["index"])
        new.update(storage.write_weight(xp, weight, stored, noise))
        for m in self.rule.moments:
            new.update(storage.write_moment(xp, m, moments[m.name], stored[m.name].dtype, noise))
        return new

    def _clock(self, xp: Any, stored: State, h: Hyper) -> Clock:
        t = xp.scalar(stored["step"]) + 1
        momenta = (stored["mu"], stored["mu_next"]) if self.rule.scheduled else None
        if not self.rule.tracks_product:
            return self.rule.clock(h, t, None, momenta)
        last = stored["mu_product"]
        clock = self.rule.clock(h, t, xp.scalar(last), momenta)
        # Multiply in the stored precision, as torch does.
        return Clock(t, clock.mu, clock.mu_next, xp.scalar(last * xp.astype(clock.mu, last.dtype)))


def average_only(xp: Any, stored: State) -> dict[str, Array]:
    """The step of a weight that has no gradient: it stays, and its average goes on approaching it."""
    h = Hyper(lr=0.0, ema_decay=stored["ema_decay"])
    new = {"ema": stages.averaged(stored["ema"], storage.read_weight(xp, stored), h)}
    return {**new, "proceed": _is_number(stored["grad_factor"])} if "grad_factor" in stored else new


def _is_number(x: Array) -> Array:
    return abs(x) > -1  # false for NaN alone


def sum_of_squares(xp: Any, stored: State) -> dict[str, Array]:
    """A tensor's part in the squared norm. Its `share` is below 1 if other processes hold copies of it."""
    g = stored["grad"]
    g = xp.astype(g, xp.float64 if g.dtype == xp.float64 else xp.float32)
    return {"sum": stored["share"] * g * g}
