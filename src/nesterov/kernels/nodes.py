"""Recorded arithmetic. Everything that a back end runs is a graph of these nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

BLOCK = 128
"""Elements that share a scale in 8-bit storage. This is part of the checkpoint format."""

ITEM_SIZES = {
    **{"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2},
    **{"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1},
}


class Scope(IntEnum):
    """How many values there are, and where."""

    SETTING = 0  # one for each group of tensors, in the table
    NUMBER = 1  # one for each tensor, in the table
    SCALAR = 2  # one for each tensor, in memory
    BLOCK = 3  # one for each BLOCK elements
    ELEMENT = 4
    CHUNK = 5  # one for each chunk of work: the part of a reduction that it contributes


class Operand(NamedTuple):
    name: str
    dtype: str
    scope: Scope


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Make it with `node`, so that equal computations are one object."""

    op: str
    args: tuple[Node, ...]
    dtype: str
    scope: Scope
    detail: Any = None  # the value of a constant, or the operand of a load

    @cached_property
    def varies(self) -> bool:
        """Whether it has more than one value for a tensor."""
        return self.scope > Scope.SCALAR


_known: dict[tuple[Any, ...], Node] = {}


def node(op: str, args: tuple[Node, ...], dtype: str, scope: Scope | None = None, detail: Any = None) -> Node:
    scope = max(arg.scope for arg in args) if scope is None else scope
    # repr tells 0.0 from -0.0, and finds NaN equal to itself.
    return _known.setdefault((op, args, dtype, scope, repr(detail)), Node(op, args, dtype, scope, detail))


def load(operand: Operand) -> Node:
    return node("load", (), operand.dtype, operand.scope, operand)


def in_order(roots: Iterable[Node], descends: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Every node that the roots need, each after its arguments."""
    finished: dict[Node, None] = {}
    stack = [*roots][::-1]
    while stack:
        current = stack[-1]
        if waiting := [arg for arg in current.args if arg not in finished and descends(current)]:
            stack += reversed(waiting)
        else:
            finished[stack.pop()] = None
    return [*finished]


def operands_of(roots: Iterable[Node]) -> list[Operand]:
    return [each.detail for each in in_order(roots) if each.op == "load"]


def rewritten(roots: Iterable[Node], rewrite: Callable[[Node], Node]) -> dict[Node, Node]:
    """What each node becomes when `rewrite` is given it with its arguments already rewritten."""
    new: dict[Node, Node] = {}
    for old in in_order(roots):
        new[old] = rewrite(node(old.op, tuple(new[arg] for arg in old.args), old.dtype, old.scope, old.detail))
    return new
