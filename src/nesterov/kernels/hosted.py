"""A step on the arrays of a host that compiles for itself, and that counts one step for all its tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nesterov.rules import Scalar

from .evaluation import Evaluation, Library
from .formula import Formula
from .namespace import SIZE
from .nodes import Node, Operand, in_order, rewritten
from .tracing import STEP, on_placeholders, outline
from .values import Value, where


def dependents(roots: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """The sources, and all that is computed from them."""
    found: set[Node] = set()
    for each in in_order(roots):
        if is_source(each) or not found.isdisjoint(each.args):
            found.add(each)
    return found


def _per_tensor(roots: Iterable[Node], names: set[str]) -> set[Node]:
    return dependents(roots, lambda each: each.varies or (each.op == "load" and each.detail.name in names))


@cache
def shared_scalars(formula: Formula, differing: tuple[Operand, ...] = ()) -> tuple[str, ...]:
    """The scalars that take the same values for every tensor, if only these settings differ between tensors."""
    update = on_placeholders(formula)
    scalars = [name for name, declared in outline(formula).state.items() if isinstance(declared, Scalar)]
    own = {operand.name for operand in (SIZE, *differing)}
    for _ in scalars:  # one may depend on another
        nodes = _per_tensor(update.roots(), own)
        own |= {name for name, value in update.assigned.items() if value.node in nodes}
    return tuple(name for name in scalars if name not in own)


@cache
def reads_weight(formula: Formula) -> bool:
    return any(each.op == "finite" for each in in_order(on_placeholders(formula).roots()))


@cache
def is_linear(formula: Formula) -> bool:
    """Whether it only scales and adds arrays, so that it can be applied to the parts of a sum one by one."""

    def keeps_it(each: Node) -> bool:
        arrays = [arg.varies for arg in each.args]
        allowed = {"add": all(arrays), "sub": all(arrays), "mul": sum(arrays) == 1, "div": arrays == [True, False]}
        return not (each.varies or any(arrays)) or each.op == "load" or allowed.get(each.op, False)

    return all(map(keeps_it, in_order(on_placeholders(formula).roots())))


def _exact_at_multiples(each: Node) -> Node:
    """XLA divides by a constant through its reciprocal, after which ⌊t / period⌋ may rise a step late."""
    if each.op != "floor" or each.args[0].op != "div":
        return each
    above, (dividend, divisor) = Value(each) + 1, map(Value, each.args[0].args)
    return where(above * divisor == dividend, above, Value(each)).node  # type: ignore[no-any-return]


class _Graph(NamedTuple):
    change: Node
    assigned: dict[str, Node]
    common: list[Node]  # what each tensor's nodes need of those that are the same for all
    applied: list[Node]


@cache
def _graph(formula: Formula, dtype: str, shared: tuple[str, ...]) -> _Graph:
    update = on_placeholders(formula, dtype)
    new = rewritten(update.roots(), _exact_at_multiples)
    roots = [new[root] for root in update.roots()]
    own = _per_tensor(roots, {SIZE.name, *outline(formula).state} - {*shared})
    nodes = [each for each in in_order(roots) if each in own]
    return _Graph(
        roots[0],
        dict(zip(update.assigned, roots[1:], strict=True)),
        [*dict.fromkeys(arg for each in nodes for arg in each.args if arg not in own)],
        [each for each in nodes if each.op == "apply"],
    )


class HostedStep:
    """One step. What is the same for every tensor is computed once.

    `t` is the step as an array, and `step_at(offset)` is what the rule's functions get for t + offset. `shared` has
    the values before the step of the scalars that are kept once for all tensors.
    """

    def __init__(
        self,
        library: Library,
        formula: Formula,
        numbers: Sequence[Any],
        functions: Mapping[str, Any],
        t: Any,
        step_at: Callable[[int], Any],
        shared: Mapping[str, Any],
    ) -> None:
        self._library, self._formula, self._functions, self._step_at = library, formula, functions, step_at
        self._shared = tuple(shared)
        settings = {operand.name: number for operand, number in zip(formula.settings(), numbers, strict=True)}
        self._inputs = {**settings, **shared, STEP.name: t}
        self._for_all = Evaluation(library, self._read_common)
        self._common: dict[str, dict[Node, Any]] = {}

    def _read_common(self, operand: Operand) -> Any:
        if call := outline(self._formula).calls.get(operand):
            keyword, offset = call
            value = self._functions[keyword](self._step_at(offset))
        else:
            value = self._inputs[operand.name]
        if isinstance(value, int | float | np.generic | np.ndarray):
            return np.float64(np.asarray(value).item())
        value = self._library.cast(value, operand.dtype)
        return value[(0,) * len(value.shape)] if value.shape else value

    def _as_array(self, node: Node) -> Any:
        with np.errstate(all="ignore"):
            return self._library.cast(self._for_all(node), node.dtype)

    def new_shared(self) -> dict[str, Any]:
        assigned = _graph(self._formula, "float64", self._shared).assigned
        return {name: self._as_array(assigned[name]) for name in self._shared if name in assigned}

    def of_tensor(self, dtype: str, weight: Any, grad: Any, state: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The amount to subtract, and the state that was assigned. Arrays come in `dtype`, and scalars in any."""
        graph, library = _graph(self._formula, dtype, self._shared), self._library
        if dtype not in self._common:
            self._common[dtype] = {each: self._as_array(each) for each in graph.common}
        inputs = {**state, "weight": weight, "grad": grad}

        def read(operand: Operand) -> Any:
            if operand == SIZE:
                return float(np.prod(tuple(weight.shape)))
            value = inputs[operand.name]
            return library.cast(value, operand.dtype) if operand.name in scalars else value

        scalars = {name for name, declared in outline(self._formula).state.items() if isinstance(declared, Scalar)}
        value = Evaluation(library, read, self._common[dtype])
        with np.errstate(all="ignore"):
            for each in graph.applied:
                value.known[each] = self._applied(each.detail, dtype, value(each.args[0]))
            return value(graph.change), {name: value(each) for name, each in graph.assigned.items() if name in state}

    def _applied(self, keyword: str, dtype: str, array: Any) -> Any:
        result = self._functions[keyword](array)
        if not hasattr(result, "shape") or tuple(result.shape) != tuple(array.shape):
            found = list(result.shape) if hasattr(result, "shape") else type(result).__name__
            raise ValueError(f"the function of xp.apply was given an array of {list(array.shape)} and returned {found}")
        return self._library.cast(result, dtype)
