"""Reads arithmetic as sums of scaled products, each of which torch adds to an array in one operation."""

from collections import Counter
from collections.abc import Set
from typing import Any, NamedTuple

from ..graph import GRAD_FACTOR, Pass
from ..nodes import Node, Operand, Scope, node, operands_of
from ..values import Value, astype, constant


class Term(NamedTuple):
    """`factor` times one array, or the product or the quotient of two. With no arrays it is the factor alone."""

    factor: Any  # 1, -1 or a per-tensor value
    arrays: tuple[Node, ...]
    op: str = ""

    @property
    def is_unscaled(self) -> bool:
        return isinstance(self.factor, int) and self.factor == 1


def simplified(one_pass: Pass, zeros: Set[Operand]) -> Pass:
    """The pass without its decay, if the settings in `zeros` turn that off."""

    def rewrite(each: Node) -> Node:
        if each.op in ("either", "usually"):  # neither shortcut is of use here
            return each.args[0 if each.op == "either" else 1]
        if each.op != "add" or not each.varies:
            return each
        for rest, decay in (each.args, each.args[::-1]):
            if decay.op == "mul" and {arg.op == "finite" for arg in decay.args} == {True, False}:
                weight, rate = sorted(decay.args, key=lambda arg: arg.op != "finite")
                if _vanishes(rate, zeros) and rest.scope == each.scope:
                    return rest
                # As in torch, an L2 penalty sees an infinite weight as it is. Hiding it would take another pass.
                if not rate.varies and {o.name for o in operands_of([rest])} <= {"grad", GRAD_FACTOR.name}:
                    return node("add", (rest, node("mul", (rate, weight.args[0]), each.dtype)), each.dtype)
        return each

    return one_pass.rewritten(rewrite)


def _vanishes(rate: Node, zeros: Set[Operand]) -> bool:
    if rate.op in ("mul", "astype") and not rate.varies:
        return any(_vanishes(arg, zeros) for arg in rate.args)
    return rate.op == "load" and rate.detail in zeros


class Terms:
    """A node that several others use stays whole, so that it is computed once."""

    def __init__(self, one_pass: Pass) -> None:
        results = [*one_pass.arrays.values(), *(reduction.of for reduction in one_pass.reductions)]
        self._uses = Counter([*results, *(arg for each in one_pass.body() for arg in dict.fromkeys(each.args))])

    def of(self, whole: Node) -> list[Term] | None:
        """None if the node is not such a sum."""
        if whole.scope != Scope.ELEMENT or "float" not in whole.dtype:
            return None
        # In `weight - change`, the decay within the change must merge with the weight, or ∞ would meet −∞.
        weight = (
            whole.args[0] if whole.op == "sub" and node("finite", whole.args[:1], whole.dtype) in self._uses else None
        )
        terms = self._opened(whole, 1, weight)
        return _merged(terms) if terms and weight else terms

    def _within(self, part: Node, factor: Any, weight: Node | None) -> list[Term]:
        if not part.varies:
            return [Term(factor * Value(part), ())]
        if part.op == "finite" and part.args[0] is weight:
            return [Term(factor, part.args)]
        is_free = self._uses[part] == 1 or _scaling(part) is not None
        return (self._opened(part, factor, weight) if is_free else None) or [Term(factor, (part,))]

    def _opened(self, whole: Node, factor: Any, weight: Node | None) -> list[Term] | None:
        # Elsewhere a factor stays outside a sum, so that equal terms cancel exactly.
        if whole.op in ("add", "sub") and (isinstance(factor, int) or (weight and self._decays(whole, weight))):
            left, right = whole.args
            return self._within(left, factor, weight) + self._within(
                right, factor * (-1) ** (whole.op == "sub"), weight
            )
        if scaling := _scaling(whole):
            return self._within(scaling[0], factor * scaling[1], weight)
        if whole.op in ("mul", "div") and all(arg.varies for arg in whole.args):
            left, left_factor = _unscaled(whole.args[0])
            right, right_factor = _unscaled(whole.args[1]) if whole.op == "mul" else (whole.args[1], 1)
            return [Term(factor * left_factor * right_factor, (left, right), whole.op)]
        return None

    def _decays(self, whole: Node, weight: Node) -> bool:
        parts = [_unscaled(arg)[0] for arg in whole.args] if whole.op in ("add", "sub") else []
        return any(part.args == (weight,) if part.op == "finite" else self._decays(part, weight) for part in parts)


def _scaling(whole: Node) -> tuple[Node, Any] | None:
    """The array and the number, if this is their product."""
    if whole.op == "mul" and sum(arg.varies for arg in whole.args) == 1:
        array, number = sorted(whole.args, key=lambda arg: not arg.varies)
        return array, -1 if number is constant(-1, number.dtype).node else Value(number)
    if whole.op == "div" and whole.varies and not whole.args[1].varies:
        return whole.args[0], 1 / Value(whole.args[1])
    return None


def _unscaled(whole: Node) -> tuple[Node, Any]:
    if (scaling := _scaling(whole)) is None:
        return whole, 1
    array, factor = _unscaled(scaling[0])
    return array, factor * scaling[1]


def _merged(terms: list[Term]) -> list[Term]:
    """Add up the terms that are multiples of the first."""
    first, rest = terms[0], []
    for term in terms[1:]:
        if term.arrays == first.arrays and not term.op:
            first = first._replace(factor=astype(first.factor, first.arrays[0].dtype) + term.factor)
        else:
            rest.append(term)
    return [first, *rest]


def complements(decay: Any, share: Any) -> bool:
    """Whether `share` was written as 1 − `decay`."""
    if not (isinstance(decay, Value) and isinstance(share, Value)):
        return False
    decay, share = (x.node.args[0] if x.node.op == "astype" else x.node for x in (decay, share))
    return bool(share.op == "sub" and share.args == (constant(1, decay.dtype).node, decay))
