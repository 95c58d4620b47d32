"""Keeps subnormal numbers from slowing a step down, without letting that change its result.

An idle moment decays into subnormals and rounding then holds it there, where x86 can be a hundred times slower.
Flushing them to zero in hardware costs nothing, but a division by a tiny ε would magnify the error. So a tensor is
flushed only if the rule's arithmetic shows that to be harmless. Otherwise just its idle moments are.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .nodes import Node, in_order
from .values import Value, astype, constant, maximum, minimum, operation, where

_SMOOTH = ("add", "sub", "mul", "div", "abs", "sqrt", "maximum", "minimum", "finite", "spread", "apply")
_SAFE_FOR_ALL = 1e-11  # a flushed mean of squares moves its root by 3e-18
_SAFE_FOR_NUMERATORS = 1e-31


class Margin(NamedTuple):
    """How far a rule magnifies an error in a subnormal number."""

    is_smooth: bool  # it has no comparison, logarithm or reduction of arrays
    denominator: Any  # the least by which it divides, for each tensor

    @classmethod
    def of(cls, results: Iterable[Node], inputs: Iterable[Node]) -> "Margin":
        given = set(inputs)
        nodes = [each for each in in_order(results, lambda each: each not in given) if each not in given]
        on_arrays = [each for each in nodes if any(arg.varies for arg in each.args)]
        floors = [abs(_floor_of(each.args[1])) for each in on_arrays if each.op == "div"]
        return cls(all(each.op in _SMOOTH for each in on_arrays), reduce(minimum, floors, constant(1, "float64")))

    def may_flush(self) -> Any:
        return self.denominator >= _SAFE_FOR_ALL if self.is_smooth else constant(False, "bool")

    def settling(self, new: Value, old: Value, grad: Value, signed: bool) -> Any:
        """`new`, with a note that a back end may store zero if it is subnormal and has no gradient.

        A moment that may be a denominator, or be divided by next to nothing, is kept until it can fall no further.
        """
        is_idle, is_stuck = (grad == 0) & (abs(new) < float(np.finfo(new.dtype).tiny)), new == old
        is_spent = is_stuck | (self.denominator >= _SAFE_FOR_NUMERATORS) if signed else is_stuck
        return operation("either", new, where(is_idle & is_spent, 0, new))


def _floor_of(denominator: Node) -> Any:
    """What is left of it when its arrays are zero."""
    if not denominator.varies:
        return astype(Value(denominator), "float64")
    if denominator.op in ("add", "mul", "sqrt"):
        return operation(denominator.op, *map(_floor_of, denominator.args))
    return maximum(*map(_floor_of, denominator.args)) if denominator.op == "maximum" else constant(0, "float64")
