"""Keeps subnormal numbers from slowing a step down, without letting that change its result.

An idle moment decays into subnormals and rounding then holds it there, where x86 can be a hundred times slower.
Flushing them to zero in hardware costs nothing, but a division by a tiny ε would magnify the error. So a tensor is
flushed only if the rule's arithmetic shows that to be harmless. Otherwise just its idle moments are.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .nodes import Node, in_order
from .values import Value, astype, constant, maximum, operation, where

_KEEP_ERRORS_SMALL = ("add", "sub", "mul", "div", "abs", "sqrt", "maximum", "minimum", "finite", "spread", "apply")
_SAFE_DENOMINATOR = 1e-11  # a flushed mean of squares moves its root by 3e-18


def may_flush(results: Iterable[Node], inputs: Iterable[Node]) -> Any:
    """A per-tensor mask: whether subnormals make no difference to what a rule computes from its inputs."""
    given = set(inputs)
    safe = constant(True, "bool")
    for each in in_order(results, lambda each: each not in given):
        if each in given or not any(arg.varies for arg in each.args):
            continue
        if each.op not in _KEEP_ERRORS_SMALL:
            return constant(False, "bool")
        if each.op == "div":
            safe &= abs(_floor_of(each.args[1])) >= _SAFE_DENOMINATOR
    return safe


def _floor_of(denominator: Node) -> Any:
    """What is left of it when its arrays are zero."""
    if not denominator.varies:
        return astype(Value(denominator), "float64")
    if denominator.op in ("add", "mul", "sqrt"):
        return operation(denominator.op, *map(_floor_of, denominator.args))
    return maximum(*map(_floor_of, denominator.args)) if denominator.op == "maximum" else constant(0, "float64")


def settling(new: Value, old: Value, grad: Value, signed: bool) -> Any:
    """`new`, with a note that a back end may store zero if it is subnormal and has no gradient.

    A moment that is never negative may be a denominator, so it is kept until it can fall no further.
    """
    is_idle = (grad == 0) & (abs(new) < float(np.finfo(new.dtype).tiny))
    return operation("either", new, where(is_idle if signed else is_idle & (new == old), 0, new))
