"""Computes nodes with an array library, one operation at a time."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .nodes import Node, Operand, in_order


class Library(NamedTuple):
    """How a library computes each operation.

    `cast(x, dtype)` takes one of its arrays, or a NumPy value. It may answer float64 with the widest type it has.
    """

    operations: Mapping[str, Callable[..., Any]]
    cast: Callable[[Any, str], Any]


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "abs", "lt", "le", "eq", "ne", "xor")},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_},
    **{"shl": operator.lshift, "shr": operator.rshift},
    **{"either": lambda exact, _: exact, "usually": lambda _, careful, __: careful},
}


def like_numpy(xp: Any) -> dict[str, Callable[..., Any]]:
    """The operations of a rule, from a module whose functions have NumPy's names."""
    same = ("sqrt", "sign", "floor", "exp", "log", "tanh", "where", "maximum", "minimum", "sum")
    return {
        **OPERATORS,
        "bitcast": lambda x, dtype: x.view(dtype),
        **{name: getattr(xp, name) for name in same},
        "max": lambda x: xp.max(x, initial=-math.inf),
        "finite": lambda x: xp.where(xp.isinf(x), xp.zeros_like(x), x),
        "spread": lambda value, like: xp.broadcast_to(value, xp.shape(like)),
    }


def _cast(x: Any, dtype: str) -> Any:
    """Only a linear formula is given complex numbers, and they stay complex."""
    if not isinstance(x, _ON_HOST):
        return np.dtype(dtype).type(x)
    return x.astype(np.result_type(dtype, np.complex64) if x.dtype.kind == "c" else dtype)


NUMPY = Library(like_numpy(np), _cast)
_ON_HOST = (np.generic, np.ndarray)


@cache
def _in_a_row(roots: tuple[Node, ...]) -> tuple[dict[Node, Any], list[Node], list[Any]]:
    def function_of(node: Node) -> Any:
        if node.op == "bitcast":
            return operator.methodcaller("view", node.dtype)
        return np.dtype(node.dtype).type if node.op == "astype" else NUMPY.operations[node.op]

    nodes = in_order(roots)
    return (
        {node: _cast(node.detail, node.dtype) for node in nodes if node.op == "constant"},
        [node for node in nodes if node.op == "load"],
        [(node, function_of(node), node.args) for node in nodes if node.args],
    )


class Evaluation:
    """The values of nodes. Whatever depends on Python's and NumPy's numbers alone is computed by NumPy, in float64.

    Use it within `np.errstate(all="ignore")`, as infinities and NaN are results like any other.
    """

    def __init__(self, library: Library, read: Callable[[Operand], Any], known: Mapping[Node, Any] = {}) -> None:
        self._library, self._read, self.known = library, read, dict(known)

    def __call__(self, node: Node) -> Any:
        if (value := self.known.get(node)) is None:
            value = self.known[node] = self._computed(node)
        return value

    def compute_on_host(self, roots: tuple[Node, ...]) -> None:
        """Compute these per-tensor values in one quick sweep, unless one of their inputs lies on a device."""
        constants, loads, operations = _in_a_row(roots)
        known = self.known
        known |= constants
        if all(isinstance(self(node), _ON_HOST) for node in loads):
            for node, function, args in operations:
                known[node] = function(*map(known.__getitem__, args))

    def _computed(self, node: Node) -> Any:
        if node.op == "index":
            return self._library.operations["index"]()
        if not node.args:
            value = node.detail if node.op == "constant" else self._read(node.detail)
            is_ready = type(value) is np.float64 and node.dtype == "float64"
            return NUMPY.cast(value, node.dtype) if not is_ready and isinstance(value, int | float) else value
        args, library = [*map(self, node.args)], NUMPY
        if node.varies or not all(isinstance(arg, _ON_HOST) for arg in args):
            library = self._library
            args = [
                library.cast(value, arg.dtype) if isinstance(value, _ON_HOST) else value
                for value, arg in zip(args, node.args, strict=True)
            ]
        if node.op == "astype":
            return library.cast(args[0], node.dtype)
        if node.op == "bitcast":
            return library.operations["bitcast"](args[0], node.dtype)
        result = library.operations[node.op](*args)
        return library.cast(result, node.dtype) if node.op in ("sum", "max") else result
