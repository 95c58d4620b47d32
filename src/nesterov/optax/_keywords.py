"""A rule's keywords as optax's users give them: numbers, arrays, tracers and schedules."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from nesterov._renames import Renames
from nesterov.rules import Array, Rule


def _mapped(rule: Rule, keywords: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The keywords, with each value that stands for a number changed."""
    new = dict(keywords)
    for name in keywords.keys() & rule.keywords.keys():
        kind, value = rule.keywords[name].kind, keywords[name]
        if kind == "number":
            new[name] = change(value)
        elif kind == "numbers" and isinstance(value, tuple | list):
            new[name] = tuple(map(change, value))
    return new


def at_count(rule: Rule, keywords: Mapping[str, Any], count: Array) -> dict[str, Any]:
    """The keywords after `count` steps. A function in place of a number is one of optax's schedules."""
    return _mapped(rule, keywords, lambda value: jnp.asarray(value(count)) if callable(value) else value)


def at_start(rule: Rule, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return at_count(rule, keywords, jnp.zeros([], jnp.int32))


def unless_zero(number: Array) -> Array:
    """None in place of a constant 0, so that the rule leaves that term out."""
    return None if isinstance(number, int | float) and number == 0 else number


def _is_rounded(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.nbytes == 2


def check(rule: Rule, keywords: Mapping[str, Any], renames: Renames, *, lenient: bool) -> None:
    for name in rule.functions & keywords.keys():
        if rule.keywords[name].kind == "function" and isinstance(keywords[name], jax.Array):
            raise TypeError(f'{name} must be a function; under inject_hyperparams, pass static_args="{name}"')
    with suppress(jax.errors.ConcretizationTypeError):  # a validator cannot judge a number that is being traced
        renames.check(rule, keywords, lenient=lenient)
        try:
            renames.check(rule, _mapped(rule, keywords, lambda x: x.item() if _is_rounded(x) else x), lenient=lenient)
        except ValueError as error:
            hint = "It was rounded to 16 bits; pass hyperparam_dtype=jnp.float32 to inject_hyperparams"
            raise ValueError(f"{error}. {hint}") from None
