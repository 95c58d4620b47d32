"""Records what a program computes, as a graph that a back end can compile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partialmethod
from typing import Any, NamedTuple, TypeAlias

Program: TypeAlias = Callable[[Any, Mapping[str, Any]], dict[str, Any]]
"""A pure, hashable function `(xp, inputs) -> outputs`. Each output is stored over the input of its name.

Two names are special. The input `index` numbers the elements, and if the output `proceed` is false, nothing
is stored for that tensor.
"""

BLOCK = 128
"""Elements that share a scale in 8-bit storage. This is part of the checkpoint format."""

ITEM_SIZES = {
    **{"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2},
    **{"int32": 4, "int16": 2, "int8": 1, "uint8": 1},
}


class Scope(IntEnum):
    """How many values an operand has for each tensor."""

    NUMBER = 0  # one, passed by value as a float64
    SCALAR = 1  # one, in memory
    BLOCK = 2  # one for each BLOCK elements
    ELEMENT = 3
    CHUNK = 4  # an output only: the float64 sum over each chunk of work


class Operand(NamedTuple):
    name: str
    dtype: str
    scope: Scope


PRESENT = Operand("present", "float64", Scope.NUMBER)
"""Every graph has this operand. A tensor for which it is 0 is left alone."""


@dataclass(frozen=True, eq=False)
class Node:
    """A value that a kernel will compute. Arithmetic on nodes makes more nodes."""

    op: str
    args: tuple[Node, ...]
    dtype: str
    scope: Scope
    detail: Any = None  # the value of a constant, or the operand of a load

    def _combine(self, op: str, other: Any, *, swap: bool = False, dtype: str | None = None) -> Node:
        args = _alike(other, self) if swap else _alike(self, other)
        return _apply(op, args, dtype or args[0].dtype)

    __add__, __radd__ = partialmethod(_combine, "add"), partialmethod(_combine, "add", swap=True)
    __sub__, __rsub__ = partialmethod(_combine, "sub"), partialmethod(_combine, "sub", swap=True)
    __mul__, __rmul__ = partialmethod(_combine, "mul"), partialmethod(_combine, "mul", swap=True)
    __truediv__, __rtruediv__ = partialmethod(_combine, "div"), partialmethod(_combine, "div", swap=True)
    __and__, __or__ = partialmethod(_combine, "and"), partialmethod(_combine, "or")
    __lshift__, __rshift__ = partialmethod(_combine, "shl"), partialmethod(_combine, "shr")
    __xor__, __rpow__ = partialmethod(_combine, "xor"), partialmethod(_combine, "pow", swap=True)
    __gt__ = partialmethod(_combine, "greater", dtype="bool")
    __lt__ = partialmethod(_combine, "greater", dtype="bool", swap=True)

    def __pow__(self, exponent: Any) -> Node:
        return Tracer.sqrt(self) if exponent == 0.5 else self._combine("pow", exponent)

    def __neg__(self) -> Node:
        return self._combine("mul", -1)

    def __abs__(self) -> Node:
        return _apply("abs", (self,), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a program cannot branch on a value; use xp.where")


def _apply(op: str, args: tuple[Node, ...], dtype: str) -> Node:
    return Node(op, args, dtype, max(arg.scope for arg in args))


def _alike(*values: Any) -> tuple[Node, ...]:
    """Give the values the dtype of the one with the widest scope, as torch does with scalars."""
    dtype = max((value for value in values if isinstance(value, Node)), key=lambda node: node.scope).dtype
    return tuple(Tracer.astype(value, dtype) for value in values)


class Tracer:
    """The `xp` of a program that is being recorded. `plain.TorchOps` has the same names."""

    float64, float32, float16, bfloat16 = "float64", "float32", "float16", "bfloat16"
    int32, int16, int8, uint8 = "int32", "int16", "int8", "uint8"

    @staticmethod
    def astype(x: Any, dtype: str) -> Node:
        if not isinstance(x, Node):
            return Node("constant", (), dtype, Scope.NUMBER, x if "int" in dtype else float(x))
        if x.dtype == dtype:
            return x
        # Few processors convert bfloat16, which is the upper half of a float32.
        if x.dtype == "bfloat16":
            bits: Any = Tracer.astype(Tracer.bitcast(x, "int16"), "int32")
            return Tracer.astype(Tracer.bitcast(bits << 16, "float32"), dtype)
        if dtype == "bfloat16":
            x = Tracer.astype(x, "float32")
            bits = Tracer.bitcast(x, "int32")
            to_even = Tracer.where(Tracer.isnan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
            return Tracer.bitcast(Tracer.astype(to_even, "int16"), dtype)
        if {x.dtype, dtype} == {"float16", "float64"}:  # nor do they go between these in one step
            x = Tracer.astype(x, "float32")
        return _apply("astype", (x,), dtype)

    @staticmethod
    def scalar(x: Node) -> Node:
        """A counter as a float64."""
        return Tracer.astype(x, "float64")

    @staticmethod
    def bitcast(x: Node, dtype: str) -> Node:
        return _apply("bitcast", (x,), dtype)

    @staticmethod
    def sqrt(x: Node) -> Node:
        return _apply("sqrt", (x,), x.dtype)

    @staticmethod
    def floor(x: Node) -> Node:
        return _apply("floor", (x,), x.dtype)

    @staticmethod
    def isnan(x: Node) -> Node:
        return _apply("isnan", (x,), "bool")

    @staticmethod
    def where(condition: Node, a: Any, b: Any) -> Node:
        a, b = _alike(a, b)
        return _apply("where", (condition, a, b), a.dtype)

    @staticmethod
    def maximum(a: Any, b: Any) -> Node:
        """The larger value, or NaN if either is."""
        return Tracer.where(a > b if "int" in a.dtype else (a > b) | Tracer.isnan(a), a, b)

    @staticmethod
    def minimum(a: Any, b: Any) -> Node:
        return Tracer.where(a < b if "int" in a.dtype else (a < b) | Tracer.isnan(a), a, b)

    @staticmethod
    def block_max(x: Node) -> Node:
        """The largest of each block of non-negative integers."""
        return Node("block_max", (x,), x.dtype, Scope.BLOCK)

    @staticmethod
    def spread(per_block: Node, like: Node) -> Node:
        """Each block's value at each of its elements. A kernel holds whole blocks, so it broadcasts."""
        return per_block


@dataclass(frozen=True, eq=False)
class Graph:
    """A program for one combination of dtypes, cut in two.

    The *prologue* runs once per tensor: it computes `proceed` and `coefficients`, and stores `counters`.
    The *body* runs over the elements, and stores `arrays`.
    """

    operands: tuple[Operand, ...]
    proceed: Node
    coefficients: tuple[Node, ...]
    counters: dict[Operand, Node]
    arrays: dict[Operand, Node]

    def in_scope(self, *scopes: Scope) -> list[Operand]:
        return [operand for operand in self.operands if operand.scope in scopes]


@cache
def trace(program: Program, operands: tuple[Operand, ...]) -> Graph:
    operands = (*operands, PRESENT)
    inputs: dict[str, Any] = {o.name: Node("load", (), o.dtype, o.scope, o) for o in operands}
    outputs = program(Tracer, {**inputs, "index": Node("index", (), "int32", Scope.ELEMENT)})
    proceed = inputs[PRESENT.name] > 0
    if "proceed" in outputs:
        proceed &= outputs.pop("proceed")
    stores = {operand: outputs[operand.name] for operand in operands if operand.name in outputs}
    counters = {o: Tracer.astype(node, o.dtype) for o, node in stores.items() if o.scope == Scope.SCALAR}
    arrays = {operand: node for operand, node in stores.items() if operand.scope > Scope.SCALAR}
    return Graph(operands, proceed, _coefficients(arrays.values()), counters, arrays)


def _coefficients(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The per-tensor values that per-element arithmetic reads."""
    reached: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in reached:
            reached[node] = None
            for arg in node.args if node.scope > Scope.SCALAR else ():
                visit(arg)

    for root in roots:
        visit(root)
    return tuple(node for node in reached if node.scope <= Scope.SCALAR and node.op != "constant")
