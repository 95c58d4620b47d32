"""An optimizer's checked settings, and Keras's weight decay as a part of its rule."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

import keras
import numpy as np

from nesterov.kernels.buffers import Buffers
from nesterov.kernels.formula import Formula, setting, split
from nesterov.kernels.hosted import shared_scalars
from nesterov.kernels.tracing import called, outline
from nesterov.rules import Array, Rule, look_ahead
from nesterov.rules.parts import Decay
from nesterov.schedules import Schedule

from ._back_end import NAME

DECAY = "weight_decay"
CAUTIOUS = "cautious_decay"
STATE_DTYPE = "state_dtype"


def added_arguments(rule: Rule) -> dict[str, Any]:
    """The arguments that every optimizer here has beyond Keras's, and their defaults, unless the rule has others."""
    has_another = CAUTIOUS in rule.keywords and rule.keywords[CAUTIOUS].default is not False
    return {**({} if has_another else {CAUTIOUS: False}), **look_ahead.offered_for(rule), STATE_DTYPE: None}


class Settings:
    """It never changes: an assignment to the optimizer makes a new one.

    `arguments` has Keras's names and `keywords` the rule's. Neither has the learning rate.
    """

    def __init__(self, rule: Rule, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
        self.arguments, self._keywords = arguments, keywords
        outline(split(rule, self._with_rate(1.0) | self._without_decay(rule))[0])  # mistakes show in the user's lines
        self.decays = not _is_off(keywords[DECAY])
        is_cautious = CAUTIOUS not in rule.keywords and _asks_for_caution(rule, keywords[CAUTIOUS])
        decayed = rule if DECAY in rule.keywords or not self.decays else _with_keras_decay(rule, is_cautious)
        self.rule, self._keywords = look_ahead.as_asked(decayed, keywords)
        for name in look_ahead.offered_for(rule).keys() & self._keywords.keys():
            self.rule.keywords[name].check(keywords[name])
        self.formula, _, self.functions = split(self.rule, self.keywords(1.0, decays=True))
        self.needs = outline(self.formula)
        self.state_dtype = _state_dtype(self.formula, arguments[STATE_DTYPE])
        self.shared = shared_scalars(self.formula, (setting(DECAY),))
        called(self.formula, self.functions, [1])  # a compiled step cannot raise, so the first values are checked here

    def _with_rate(self, learning_rate: Any) -> dict[str, Any]:
        return {**self._keywords, "lr": learning_rate}

    @staticmethod
    def _without_decay(rule: Rule) -> dict[str, Any]:
        return {DECAY: None if DECAY not in rule.keywords or rule.keywords[DECAY].optional else 0.0}

    def keywords(self, learning_rate: Any, decays: bool) -> dict[str, Any]:
        """For a variable that `decays`, or one that is excluded from weight decay."""
        keywords = self._with_rate(learning_rate)
        return keywords if decays and self.decays else keywords | self._without_decay(self.rule)


def _state_dtype(formula: Formula, name: Any) -> str | None:
    """8-bit blocks are cut differently on each back end, so a saved model could not move between them."""
    if name is None:
        return None
    if name != "bfloat16" or NAME not in ("jax", "torch", "tensorflow"):
        raise ValueError(f'{STATE_DTYPE} must be None or, on JAX, torch and TensorFlow, "bfloat16"; it is {name!r}')
    return Buffers(formula, name).state_dtype


def _is_off(number: Any) -> bool:
    return number is None or (isinstance(number, int | float) and number == 0)


def _asks_for_caution(rule: Rule, cautious: Any) -> bool:
    """For a rule that has no such keyword."""
    if not isinstance(cautious, int | np.bool_):
        raise TypeError(f"{CAUTIOUS} must be True or False, not {cautious!r}")
    if cautious and DECAY in rule.keywords:
        raise ValueError(f"{rule.__name__} applies {DECAY} itself, so {CAUTIOUS} must be one of its keywords too")
    return bool(cautious)


@cache
def _with_keras_decay(rule: Rule, is_cautious: bool) -> Rule:
    """Keras shrinks the weight before the step. Inside the rule, that saves a pass and spares infinite weights."""

    def decayed(xp: Any, weight: Array, grad: Array, state: Any, t: Array, *, weight_decay: Any, **own: Any) -> Array:
        if weight_decay is None:
            return rule.function(xp, weight, grad, state, t, **own)
        if is_cautious:  # the step decides, so it comes first
            step = rule.function(xp, weight, grad, state, t, **own)
            return Decay(xp, weight, weight_decay, decoupled=True, cautious=True).in_step(step, own.get("lr", 1))
        lost = own.get("lr", 1) * weight_decay * weight
        return lost + rule.function(xp, weight - lost, grad, state, t, **own)

    added = inspect.Parameter(DECAY, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=float)
    return rule.extended(decayed, [added], {})


def saved(value: Any) -> Any:
    """A setting as a config holds it."""
    if isinstance(value, Schedule):
        return asdict(value)
    return keras.saving.serialize_keras_object(value) if callable(value) else value


def restored(value: Any, custom_objects: Any) -> Any:
    if not isinstance(value, dict):
        return value
    loaded = keras.saving.deserialize_keras_object(value, custom_objects)
    return Schedule(**loaded) if "arguments" in value else loaded
