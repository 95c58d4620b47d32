"""Cuts a program into passes over memory, wherever it needs something of a whole tensor.

Only the last pass writes the weight and its state. An earlier one just computes what later ones need to know, and
they repeat its arithmetic, which costs less than storing it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

from .nodes import Node, Operand, Scope, in_order, load, operands_of, rewritten
from .values import Value, astype, constant

Program: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]
"""A pure, hashable function of values. Each output is stored over the operand of its name, except for these:"""

PROCEED = "proceed?"  # a mask: if it is false, nothing is stored for that tensor
FLUSH = "flush?"  # a mask: whether subnormals may be taken for zero
SQUARES = "squares?"  # sums, from which the front end works out GRAD_FACTOR before any other pass

GRAD_FACTOR = Operand("grad factor", "float64", Scope.SCALAR)
PRESENT = Operand("is present", "float64", Scope.NUMBER)  # 0 leaves a tensor out
WORKSPACE = "work space"
"""The operand through which an array goes to the function of `xp.apply`, and comes back to be multiplied by GAIN."""

GAIN = Operand("work space gain", "float64", Scope.NUMBER)

IDENTITIES = {"sum": 0.0, "max": -math.inf}
"""Each reduction's result for no elements."""


class Reduction(NamedTuple):
    """A back end reduces each chunk into `parts`, and each tensor's parts into `total`."""

    op: str  # "sum" or "max"
    of: Node
    parts: Operand
    total: Operand


@dataclass(frozen=True, eq=False)
class Pass:
    """The *prologue* computes all that is one number per tensor. The *body* then runs over the elements."""

    proceed: Node
    flush: Node
    stores: dict[Operand, Node]
    reductions: tuple[Reduction, ...] = ()

    @cached_property
    def counters(self) -> dict[Operand, Node]:
        return {operand: value for operand, value in self.stores.items() if operand.scope == Scope.SCALAR}

    @property
    def arrays(self) -> dict[Operand, Node]:
        return {operand: value for operand, value in self.stores.items() if operand.scope > Scope.SCALAR}

    def body(self) -> list[Node]:
        """Its nodes in order, down to the per-tensor values that they read."""
        return in_order([*self.arrays.values(), *(each.of for each in self.reductions)], lambda each: each.varies)

    def coefficients(self) -> list[Node]:
        """What the prologue hands to the body."""
        return [each for each in self.body() if not each.varies and each.op != "constant"]

    def array_operands(self) -> list[Operand]:
        read = [each.detail for each in self.body() if each.op == "load" and each.varies]
        return [*dict.fromkeys([*read, *self.arrays])]

    def rewritten(self, rewrite: Callable[[Node], Node]) -> "Pass":
        roots = [self.proceed, self.flush, *self.stores.values(), *(each.of for each in self.reductions)]
        new = rewritten(roots, rewrite)
        stores = {operand: new[value] for operand, value in self.stores.items()}
        reductions = tuple(each._replace(of=new[each.of]) for each in self.reductions)
        return Pass(new[self.proceed], new[self.flush], stores, reductions)


@dataclass(frozen=True, eq=False)
class Graph:
    """A program for one combination of dtypes. `measure` yields the squares of the gradient, if it is clipped."""

    operands: tuple[Operand, ...]
    measure: Pass | None
    passes: tuple[Pass, ...]

    @property
    def all_passes(self) -> tuple[Pass, ...]:
        return (self.measure, *self.passes) if self.measure else self.passes


@cache
def graph_of(program: Program, operands: tuple[Operand, ...]) -> Graph:
    inputs = {operand.name: Value.of(operand) for operand in operands}
    outputs = program(inputs)
    always, never = constant(True, "bool"), constant(False, "bool")
    stores = {o: astype(outputs[o.name], o.dtype).node for o in operands if o.name in outputs}
    proceed = outputs.get(PROCEED, always) if PRESENT not in operands else Value.of(PRESENT) > 0
    whole = Pass(proceed.node, outputs.get(FLUSH, never).node, stores)

    cuts = _Cuts(inputs)
    squares = tuple(cuts.reduction(each.node) for each in outputs.get(SQUARES, ()))
    last = whole.rewritten(cuts)
    earlier = [replace(last, stores=stores, reductions=tuple(reductions)) for stores, reductions in cuts.passes]
    measure = Pass(always.node, never.node, {}, squares) if squares else None
    return Graph((*operands, *cuts.operands), measure, (*earlier, last))


class _Cuts:
    """Replaces each function of a whole tensor by a load, and puts its argument in the earliest pass it can."""

    def __init__(self, inputs: Mapping[str, Value]) -> None:
        self._inputs = inputs
        self.operands: list[Operand] = []
        self.passes: list[tuple[dict[Operand, Node], list[Reduction]]] = []
        self._known_after: dict[Operand, int] = {}

    def reduction(self, whole: Node) -> Reduction:
        name = f"{whole.op} {len(self.operands) // 2}"
        parts, total = Operand(f"parts of {name}", "float64", Scope.CHUNK), Operand(name, "float64", Scope.SCALAR)
        self.operands += parts, total
        return Reduction(whole.op, whole.args[0], parts, total)

    def __call__(self, whole: Node) -> Node:
        if whole.op not in ("sum", "max", "apply"):
            return whole
        number = max((self._known_after.get(operand, 0) for operand in operands_of(whole.args)), default=0)
        if number == len(self.passes):
            self.passes.append(({}, []))
        stores, reductions = self.passes[number]
        if whole.op == "apply":
            workspace = self._inputs[WORKSPACE]
            stores[workspace.node.detail] = astype(Value(whole.args[0]), workspace.dtype).node
            self._known_after[workspace.node.detail] = number + 1
            result: Node = (Value.of(GAIN) * astype(workspace, whole.dtype)).node
            return result
        reductions.append(reduction := self.reduction(whole))
        self._known_after[reduction.total] = number + 1
        return load(reduction.total)
