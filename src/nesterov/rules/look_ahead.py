"""Nesterov's look-ahead around any rule (EMA-Nesterov, arXiv 2605.25395)."""

import inspect
from functools import cache
from typing import Any

from .keywords import BelowOne, NonNegative, Range
from .language import Array, Moment, Rule, Scalar
from .parts import decaying_mean

DEFAULT_DECAY = 0.99

STATE: dict[str, Any] = {
    "mean_move": Moment(),
    "look_ahead_used": Scalar(limits=Range(0, excludes_high=True)),
    "peak_lr": Scalar(limits=Range(0, excludes_high=True)),
}


def _ahead(
    xp: Any, change: Array, state: Any, lr: Array, *,
    look_ahead: NonNegative = 0.5,
    look_ahead_decay: BelowOne = DEFAULT_DECAY,
) -> Array:  # fmt: skip
    """The weights hold the point ahead, x + β·m, so the next gradient is taken there with no work before it."""
    move = state.look_ahead_used * state.mean_move - change  # from the last x to this one
    state.mean_move = decaying_mean(state.mean_move, move, look_ahead_decay)
    state.peak_lr = xp.maximum(state.peak_lr, lr)
    state.look_ahead_used = xp.where(state.peak_lr > 0, look_ahead * lr / state.peak_lr, 0)
    return change - state.look_ahead_used * state.mean_move


KEYWORDS = ("look_ahead", "look_ahead_decay")


@cache
def with_look_ahead(inner: Rule) -> Rule:
    """The same rule with the keywords `look_ahead` and `look_ahead_decay`, and one more moment."""
    if taken := inner.state.keys() & STATE.keys() | inner.keywords.keys() & {*KEYWORDS}:
        raise TypeError(f"{inner.__name__} has the name {min(taken)!r}, which look_ahead needs; rename it")

    def function(xp: Any, weight: Array, grad: Array, state: Any, t: Array, **keywords: Any) -> Array:
        own = {name: keywords.pop(name) for name in KEYWORDS}
        return _ahead(xp, inner.function(xp, weight, grad, state, t, **keywords), state, keywords.get("lr", 1), **own)

    return inner.extended(function, [inspect.signature(_ahead).parameters[name] for name in KEYWORDS], STATE)
