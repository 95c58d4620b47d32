"""Turns a pass into instructions on numbered slots, and decides which may overwrite their first argument."""

from collections.abc import Callable, Set
from functools import cache, partial
from typing import Any, NamedTuple

from ..graph import Pass
from ..nodes import Node, Operand, Scope, load
from ..values import astype
from . import operations
from .terms import Term, Terms, complements, simplified

_VIEWS = ("bitcast", "spread")


class Instruction(NamedTuple):
    function: Callable[..., Any]
    args: tuple[int, ...]
    result: int
    last_needs: tuple[int, ...]  # slots that can be emptied afterwards, which bounds the temporaries


class Listing(NamedTuple):
    instructions: tuple[Instruction, ...]
    inputs: dict[Node, int]  # the slot of each operand, of the index and of each per-tensor value
    totals: tuple[int, ...]  # the slot of each reduction's result
    slots: int
    numbers: tuple[Node, ...]  # the inputs that are per-tensor values
    arrays: tuple[Operand, ...]
    is_numbered: bool  # whether the order of the elements matters


def execute(instructions: tuple[Instruction, ...], slots: list[Any]) -> None:
    for function, args, result, last_needs in instructions:
        slots[result] = function(*[slots[arg] for arg in args])
        for slot in last_needs:
            slots[slot] = None


@cache
def listing(one_pass: Pass, zeros: Set[Operand], in_place: bool, conditional: bool) -> Listing:
    """`conditional` stores only where the pass's `proceed` holds, for when the host cannot know."""
    return _Writer(simplified(one_pass, zeros)).finished(in_place and not conditional, conditional)


class _Step(NamedTuple):
    op: str
    args: tuple[int, ...]
    node: Node | None = None  # if it is computed tensor by tensor


class _Writer:
    """A step's result has the slot of its place in the list. Inputs take places too."""

    def __init__(self, one_pass: Pass) -> None:
        self._pass, self._terms = one_pass, Terms(one_pass)
        self._steps: list[_Step] = []
        self._slots: dict[Node, int] = {}
        self._inputs: dict[Node, int] = {}

    def _add(self, op: str, *args: int, node: Node | None = None) -> int:
        self._steps.append(_Step(op, args, node))
        return len(self._steps) - 1

    def _slot(self, node: Node) -> int:
        if node not in self._slots:
            self._slots[node] = self._computed(node)
        return self._slots[node]

    def _computed(self, node: Node) -> int:
        if not (node.varies and node.args):
            return self._inputs.setdefault(node, self._add("input"))
        if terms := self._terms.of(node):
            return self._summed(terms, node.dtype)
        if node.op in operations.ON_LISTS and "float" in node.dtype and node.args[0].scope == node.scope:
            return self._add(node.op, *map(self._slot, node.args))
        return self._add(node.op, *map(self._slot, node.args), node=node)

    def _summed(self, terms: list[Term], dtype: str) -> int:
        def factor(term: Term) -> int:
            return self._slot(astype(term.factor, dtype).node)

        def is_stored(term: Term) -> bool:
            return len(term.arrays) == 1 and term.arrays[0].detail in self._pass.stores

        arrays = {array: self._slot(array) for term in terms for array in term.arrays}
        # The first term is the one that may be overwritten, so a stored array leads.
        first, *rest = sorted(terms, key=lambda term: (not is_stored(term), not term.arrays, bool(term.op)))
        total, *other = [arrays[array] for array in first.arrays]
        is_pair = len(rest) == 1 and is_stored(first) and len(rest[0].arrays) == 1
        if is_pair and complements(first.factor, rest[0].factor):
            return self._add("lerp", total, arrays[rest[0].arrays[0]], factor(rest[0]))
        if not first.is_unscaled or not (other or rest):
            total = self._add("mul", total, factor(first))
        if other:
            total = self._add(first.op, total, *other)
        for term in rest:
            op = {"mul": "addcmul", "div": "addcdiv"}.get(term.op, "add_scaled" if term.arrays else "add")
            total = self._add(op, total, *[arrays[array] for array in term.arrays], factor(term))
        return total

    def _reduced(self, op: str, of: Node) -> int:
        if op == "sum" and of.op == "mul" and of.args[0] is of.args[1]:
            base = of.args[0]
            if base.op == "astype" and base.dtype == "float64":  # `norm` widens as it reads
                base = base.args[0]
            return self._add(f"squares in {of.dtype}", self._slot(base))
        return self._add(op, self._slot(of))

    def finished(self, in_place: bool, conditional: bool) -> Listing:
        # The weight comes first, since it is the likeliest to need a moment's old value.
        stores = sorted(self._pass.arrays.items(), key=lambda store: store[0].name != "weight")
        results = {self._slot(load(operand)): self._slot(value) for operand, value in stores}
        totals = tuple(self._reduced(reduction.op, reduction.of) for reduction in self._pass.reductions)
        overwriting, memory = self._overwriting(results) if in_place else (set(), {})

        pending = {target: slot for target, slot in results.items() if memory.get(slot) != target}
        for target, slot in pending.items():  # a value must not lie in an array that is overwritten before it is read
            if memory.get(slot, slot) in pending:
                pending[target] = self._add("clone", slot)
        condition = [self._slot(self._pass.proceed)] if conditional else []
        for target, slot in pending.items():
            self._add("store", target, slot, *condition)

        last_use = self._last_uses()
        instructions = tuple(
            Instruction(
                partial(operations.each, node) if node else operations.on_lists(op, place in overwriting),
                args, place, tuple({arg for arg in args if last_use[arg] == place}),
            )
            for place, (op, args, node) in enumerate(self._steps)
            if op != "input"
        )  # fmt: skip
        return Listing(
            instructions,
            self._inputs,
            totals,
            len(self._steps),
            numbers=tuple(node for node in self._inputs if not node.varies),
            arrays=tuple(node.detail for node in self._inputs if node.op == "load" and node.varies),
            is_numbered=any(node.op == "index" or node.scope == Scope.BLOCK for node in self._inputs),
        )

    def _last_uses(self) -> dict[int, int]:
        return {arg: place for place, step in enumerate(self._steps) for arg in step.args}

    def _overwriting(self, results: dict[int, int]) -> tuple[set[int], dict[int, int]]:
        """The steps that work in place, and the input in whose memory each of their results then lies."""
        last_use, steps = self._last_uses(), self._steps
        views = [(place, *step.args) for place, step in enumerate(steps) if step.op in _VIEWS]
        kept = {*results.values(), *(slot for view in views for slot in view)}
        leads_to: dict[int, set[int]] = {}
        for target, slot in results.items():
            while steps[slot].args:
                leads_to.setdefault(target, set()).add(slot)
                slot = steps[slot].args[0]

        overwriting, memory = set(), {slot: slot for slot in self._inputs.values()}
        for place, (op, args, node) in enumerate(steps):
            if node is None and op in operations.IN_PLACE and last_use[args[0]] == place and args[0] not in kept:
                owner = memory.get(args[0])
                if owner is None or place in leads_to.get(owner, ()):
                    overwriting.add(place)
                    memory |= {} if owner is None else {place: owner}
        return overwriting, memory
