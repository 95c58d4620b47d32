"""Parameters that are stepped together, and the checks that make raw addresses safe.

Nothing from an earlier step is trusted. At each step every tensor is fetched again from where the user can replace
it. Its type, dtype, device, sizes, strides and address must be as they were found, or the call is not made.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nesterov import _torch_compat
from nesterov.kernels.gpu import is_capturing
from nesterov.kernels.graph import GAIN, WORKSPACE, Graph, Pass
from nesterov.kernels.namespace import SIZE
from nesterov.kernels.tracing import called, outline

from .member import Member
from .recipe import Reading
from .sharding import holders_of, placed_like
from .state import State
from .views import is_sharded, local, real
from .workspace import Transform


class Entry(NamedTuple):
    """A member in its place in the optimizer."""

    member: Member
    param: Tensor
    position: int
    group: int
    tensors: list[Tensor]  # one for each of the member's operands
    repeats: int = 0  # how often the parameter was listed before
    is_unstarted: bool = False


class Stack(NamedTuple):
    transform: Transform
    tensor: Tensor
    slots: list[Tensor]


class Staged(NamedTuple):
    """A call's inputs for one step. While it lives, no other thread can free them."""

    tensors: list[Tensor]  # operand by operand
    states: list[Any]
    readings: list[Reading]
    numbers: dict[str, list[float]]  # what the rule's functions of the step returned
    rows: Any = None  # of a sparse gradient


_address = Tensor.data_ptr


class Call(ABC):
    """Entries with one recipe, one graph and one device. It keeps no gradient or state alive."""

    is_native = False

    def __init__(self, entries: Sequence[Entry], graph: Graph, stack: Stack | None) -> None:
        first = entries[0].member
        self.graph, self.params, self.stack = graph, [entry.param for entry in entries], stack
        self.recipe, self.device, self._sharded = first.recipe, self.params[0].device, is_sharded(self.params[0])
        self._names = [operand.name for operand in first.operands]
        self._state_getters = [itemgetter(name) for name in first.state_names]
        self._grad_positions = [entry.position for entry in entries] if first.has_grad else []
        self.drops_count = "step" in first.state_names and "step" not in self.recipe.state_of(self.params[0])
        self._repeats = [entry.repeats for entry in entries] if outline(self.recipe.formula).calls else None

        tensors = [*chain.from_iterable(zip(*[entry.tensors for entry in entries], strict=True))]
        self._is_like = (_torch_compat.guard if first.is_plain_memory else _torch_compat.described_guard)(tensors)
        self._address = _address if first.is_plain_memory else _address_if_any
        self._addresses = [*map(self._address, tensors[: len(tensors) - len(self._grad_positions)])]
        # A gradient lies elsewhere at every step, but never at 0 or where a step writes.
        self._forbidden = frozenset([0, *self._addresses])
        self._coded = [itemgetter(name) for name in first.coded()]
        self._versions = [*chain.from_iterable(zip(*[entry.member.versions for entry in entries], strict=True))]

    def _constants(self, entries: Sequence[Entry]) -> dict[str, list[float]]:
        numbers = {"ordinal": [e.position for e in entries], SIZE.name: [real(e.param).numel() for e in entries]}
        return numbers | {GAIN.name: [self.stack.transform.gain] * len(entries)} if self.stack else numbers

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Staged | None:
        """None means that something has changed. This writes to no weight or state."""
        tensors = self.params.copy()
        states = [*map(state.get, tensors)] if self._state_getters else []
        try:
            for getter in self._state_getters:
                tensors += map(getter, states)
        except (KeyError, TypeError):
            return None
        is_everyone = len(all_grads) == len(self._grad_positions)
        grads = all_grads if is_everyone else [*map(all_grads.__getitem__, self._grad_positions)]
        if self._sharded:
            tensors, grads = [*map(local, tensors)], [*map(local, map(placed_like, grads, self.params))]
        if not self._is_like(*tensors, *grads) or [*map(self._address, tensors)] != self._addresses:
            return None
        if self._coded and self._versions != _versions(self._coded, states):
            return None
        staged = Staged(tensors + grads, states, readings, {} if self._repeats is None else self._called(states))
        return staged if self._accepts(staged, [*map(self._address, grads)], grads) else None

    def _accepts(self, staged: Staged, addresses: list[int], grads: list[Tensor]) -> bool:
        return self._forbidden.isdisjoint(addresses) or all(
            address not in self._forbidden or not grad.numel() for address, grad in zip(addresses, grads, strict=True)
        )

    def _called(self, states: list[Any]) -> dict[str, list[float]]:
        """A function of the step is given ints on every device, so on a GPU this waits for the counters."""
        if self._repeats is None or "step" not in self._names:
            return {}
        counters = [held["step"] for held in states]
        if is_capturing(self.device):
            raise RuntimeError("a function of the step cannot be captured; use one from nesterov.schedules")
        taken = (
            [*map(Tensor.item, counters)]
            if counters[0].is_cpu
            else torch.stack([*map(torch.ravel, counters)]).ravel().tolist()
        )
        steps = [int(count) + 1 + repeats for count, repeats in zip(taken, self._repeats, strict=True)]
        return called(self.recipe.formula, self.recipe.functions, steps)

    def measure(self, staged: Staged) -> list[Any]:
        """Each tensor's part in the squared norm of the gradient."""
        return self._runner(staged, None)(self.graph.measure) if self.graph.measure else []

    @abstractmethod
    def prepare(self, staged: Staged, grad_factor: Any, deferred: Any = None) -> list[Callable[[], object]]:
        """Do what writes to no weight or state, and return functions that do the rest."""

    def _run_passes(self, run: Callable[[Pass], list[Any]], passes: Sequence[Pass]) -> None:
        for one_pass in passes:
            for reduction, totals in zip(one_pass.reductions, run(one_pass), strict=True):
                if holders := holders_of(self.params[0]):
                    holders.reduce(torch.as_tensor(totals), reduction.op)
            if self.stack and any(operand.name == WORKSPACE for operand in one_pass.stores):
                with torch.no_grad():
                    self.stack.transform(self.stack.tensor, self.params[0])

    @abstractmethod
    def _runner(self, staged: Staged, grad_factor: Any) -> Callable[[Pass], list[Any]]:
        """A function that runs one pass, and returns the totals that later passes read."""


def _versions(getters: list[Any], states: list[Any]) -> list[int]:
    return [*map(_torch_compat.version_reader(), chain.from_iterable(map(getter, states) for getter in getters))]


def _address_if_any(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return 0
