"""The `xp` that a rule is handed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from nesterov.rules import Array

from . import values
from .nodes import Node, Operand, Scope, node
from .values import Value, operation

SIZE = Operand("size", "float64", Scope.NUMBER)
"""The elements of the whole tensor, shards included."""


@dataclass(frozen=True)
class HostFunction:
    """What a rule gets for a keyword whose value is a function. The front end calls the real one."""

    keyword: str
    t: Node
    calls: dict[Operand, tuple[str, int]]

    def __call__(self, step: Array) -> Array:
        offset = self._offset(step.node) if isinstance(step, Value) else None
        if offset is None or not offset.is_integer():
            raise TypeError(f"call {self.keyword} with t, or t plus a whole number; for a tensor, use xp.apply")
        operand = Operand(f"{self.keyword}(t{int(offset):+})", "float64", Scope.NUMBER)
        self.calls[operand] = self.keyword, int(offset)
        return Value.of(operand)

    def _offset(self, step: Node) -> float | None:
        if step is self.t:
            return 0.0
        others = [arg for arg in step.args if arg is not self.t]
        if len(others) == 1 and others[0].op == "constant":
            if step.op == "add":
                return float(others[0].detail)
            if step.op == "sub" and step.args[0] is self.t:
                return -float(others[0].detail)
        return None


def _elementwise(op: str) -> Callable[[Array], Array]:
    return lambda x: operation(op, x)


class Namespace:
    """Functions that mean what NumPy's of the same names do."""

    inf, nan, pi, e = math.inf, math.nan, math.pi, math.e
    abs, sqrt, sign, floor = map(staticmethod, map(_elementwise, ("abs", "sqrt", "sign", "floor")))
    exp, log, tanh = map(staticmethod, map(_elementwise, ("exp", "log", "tanh")))
    where, isnan = staticmethod(values.where), staticmethod(values.isnan)
    maximum, minimum = staticmethod(values.maximum), staticmethod(values.minimum)

    def __init__(self, weight: Value) -> None:
        self._weight = weight

    def square(self, x: Array) -> Array:
        return operation("mul", x, x)

    def isfinite(self, x: Array) -> Array:
        return operation("abs", x) < math.inf

    def clip(self, x: Array, min: Array = None, max: Array = None) -> Array:
        x = x if min is None else values.maximum(x, min)
        return x if max is None else values.minimum(x, max)

    def size(self, x: Array) -> Array:
        """Of the whole tensor, shards included. So are `sum`, `max`, `min` and `mean`."""
        return Value.of(SIZE) if values.numeric(x).node.varies else 1

    def sum(self, x: Array, axis: None = None) -> Array:
        return self._reduced("sum", x, axis)

    def max(self, x: Array, axis: None = None) -> Array:
        return self._reduced("max", x, axis)

    def min(self, x: Array, axis: None = None) -> Array:
        return -self.max(-values.numeric(x), axis)

    def mean(self, x: Array, axis: None = None) -> Array:
        return self.sum(x, axis) / self.size(x)

    def _reduced(self, op: str, x: Array, axis: None) -> Array:
        if axis is not None:
            raise TypeError("a reduction covers the whole tensor; for rows or columns, use xp.apply")
        x = values.numeric(x)
        return Value(node(op, (x.node,), "float64", Scope.SCALAR)) if x.node.varies else x

    def apply(self, function: HostFunction, x: Array) -> Array:
        """What a keyword's function returns for x as one of the host's arrays, with its shape."""
        if not isinstance(function, HostFunction):
            raise TypeError("the function for xp.apply must be one of the rule's keywords")
        x = values.spread(x, self._weight)
        return Value(node("apply", (x.node,), x.dtype, detail=function.keyword))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"xp has no {name}; it has {', '.join(_public_names(self))}")


def _public_names(namespace: Any) -> list[str]:
    return [name for name in dir(type(namespace)) if not name.startswith("_")]
