"""Nesterov's look-ahead around any rule (EMA-Nesterov, arXiv 2605.25395)."""

import inspect
from collections.abc import Mapping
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


def offered_for(rule: Rule) -> dict[str, None]:
    """The keywords that a host adds to a rule's, with their defaults. A rule that has one of the names keeps it."""
    return dict.fromkeys(KEYWORDS) if rule.keywords.keys().isdisjoint(KEYWORDS) else {}


def as_asked(rule: Rule, given: Mapping[str, Any]) -> tuple[Rule, dict[str, Any]]:
    """The rule to run and its keywords, where `given` may also have those that are `offered_for` it."""
    offered = offered_for(rule)
    keywords = {name: value for name, value in given.items() if name not in offered or value is not None}
    asked = offered.keys() & keywords.keys()
    if asked == {"look_ahead_decay"}:
        raise ValueError("look_ahead_decay has no effect without look_ahead; to pause that, set it to 0")
    for name in asked:
        if isinstance(keywords[name], bool):
            raise TypeError(f"{name} must be a number or None, not {keywords[name]}")
    return with_look_ahead(rule) if asked else rule, keywords
