"""A rule's keywords as optax's users give them: numbers, arrays, tracers and schedules."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from nesterov._renames import Renames
from nesterov.rules import Array, Range, Rule

_NEAR_ONE = 0.999  # bfloat16 rounds all from 0.998 up to 1


def _mapped(rule: Rule, keywords: Mapping[str, Any], change: Callable[[Any, Any, Range], Any]) -> dict[str, Any]:
    """The keywords, with each value that stands for a number changed. `change` also gets its default and range."""
    new = dict(keywords)
    for name in keywords.keys() & rule.keywords.keys():
        keyword, value = rule.keywords[name], keywords[name]
        if keyword.kind == "number":
            new[name] = change(value, keyword.default, keyword.ranges[0])
        elif keyword.kind == "numbers" and isinstance(value, tuple | list) and len(value) == len(keyword.ranges):
            new[name] = tuple(map(change, value, keyword.default, keyword.ranges))
    return new


def at_count(rule: Rule, keywords: Mapping[str, Any], count: Array) -> dict[str, Any]:
    """The keywords after `count` steps. A function in place of a number is one of optax's schedules."""
    scheduled = _mapped(rule, keywords, lambda value, *_: jnp.asarray(value(count)) if callable(value) else value)
    return _mapped(rule, scheduled, _as_meant)


def at_start(rule: Rule, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return at_count(rule, keywords, jnp.zeros([], jnp.int32))


def unless_zero(number: Array) -> Array:
    """None in place of a constant 0, so that the rule leaves that term out."""
    return None if isinstance(number, int | float) and number == 0 else number


def _is_rounded(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype in (jnp.bfloat16, jnp.float16)


def _as_meant(value: Any, default: Any, limits: Range) -> Any:
    """`inject_hyperparams` rounds numbers to the parameters' dtype, which turns β = 0.999 into 1, or ε into 0."""
    if not _is_rounded(value):
        return value
    wide = value.astype(jnp.float32)
    if limits.high == 1:
        wide = jnp.where(wide == 1, _NEAR_ONE, wide)
    return jnp.where(value == jnp.asarray(default, value.dtype), default, wide) if isinstance(default, float) else wide


def _warn_if_rounded(value: Any, _: Any, limits: Range) -> None:
    if _is_rounded(value) and limits.high == 1:
        warnings.warn(
            "a decay rate has only 16 bits, as inject_hyperparams gives it beside 16-bit parameters. One that rounds "
            f"to its default is taken for that, and any other 1 for {_NEAR_ONE}. For exact values, pass "
            "hyperparam_dtype=jnp.float32, or put stochastic_rounding around inject_hyperparams",
            stacklevel=1,
        )


def check(rule: Rule, keywords: Mapping[str, Any], renames: Renames, *, lenient: bool) -> None:
    """`lenient` is for optax's own optimizers, which take no schedule for these numbers, and any value."""
    for name in rule.functions & keywords.keys():
        if rule.keywords[name].kind == "function" and isinstance(keywords[name], jax.Array):
            raise TypeError(f'{name} must be a function; under inject_hyperparams, pass static_args="{name}"')
    _mapped(rule, keywords, _warn_if_rounded)
    with suppress(jax.errors.ConcretizationTypeError):  # a validator cannot judge a number that is being traced
        renames.check(rule, keywords if lenient else at_start(rule, keywords), lenient=lenient)
