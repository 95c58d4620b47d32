"""Parameters that are stepped together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nesterov.kernels.gpu import is_capturing
from nesterov.kernels.graph import GAIN, WORKSPACE, Graph, Pass
from nesterov.kernels.namespace import SIZE
from nesterov.kernels.tracing import called

from .member import Member, guard_of
from .recipe import Reading
from .sharding import holders_of
from .state import State
from .views import numbers_of, real
from .watch import Watch
from .workspace import Transform

Write: TypeAlias = Callable[[], object]


class Entry(NamedTuple):
    """A member in its place in the optimizer."""

    member: Member
    param: Tensor
    position: int
    group: int
    tensors: list[Tensor]  # one for each of its operands
    repeats: int = 0  # how often the parameter was listed before
    is_unstarted: bool = False


class Stack(NamedTuple):
    transform: Transform
    tensor: Tensor
    slots: list[Tensor]


class Call(ABC):
    """Entries with one recipe, one graph and one device."""

    is_native = False
    """Whether its writes are calls of machine code alone."""

    def __init__(self, entries: Sequence[Entry], graph: Graph, stack: Stack | None) -> None:
        form = self.form = entries[0].member.form
        self.graph, self.stack, self.recipe, self.device = graph, stack, form.recipe, entries[0].param.device
        self.positions = [entry.position for entry in entries]
        self.drops_count = "step" in form.counters and "step" not in self.recipe.state_of(entries[0].param)
        self._repeats = [e.repeats for e in entries] if form.counters and self.recipe.outline.calls else None
        self._constants: dict[str, list[float]] = {SIZE.name: [real(entry.param).numel() for entry in entries]}
        if stack:
            self._constants[GAIN.name] = [stack.transform.gain] * len(entries)

        by_operand = dict(zip(form.operands, zip(*[entry.tensors for entry in entries], strict=True), strict=True))
        guarded = chain.from_iterable(tensors for o, tensors in by_operand.items() if o.name not in form.counters)
        members, params = [entry.member for entry in entries], [entry.param for entry in entries]
        self.watch = Watch(members, params, self.positions, guard_of([*guarded], form.is_plain_memory))

    @abstractmethod
    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        """This step's inputs, or None if something has changed. This writes to no weight or state."""

    def measure(self, staged: Any) -> list[Any]:
        """Each tensor's part in the squared norm of the gradient."""
        return self._runner(staged, None)(self.graph.measure) if self.graph.measure else []

    @abstractmethod
    def prepare(self, staged: Any, grad_factor: Any, deferred: Any) -> list[Write]:
        """Do what writes to no weight or state, and return functions that do the rest."""

    @abstractmethod
    def _runner(self, staged: Any, grad_factor: Any) -> Callable[[Pass], list[Any]]:
        """A function that runs one pass, and returns the totals that later passes read."""

    def _all_passes(self, run: Callable[[Pass], list[Any]], states: list[Any], grad_factor: Any) -> Write:
        if self.stack:
            self.stack.transform.check(self.watch.params[0], states)
        return partial(self._run_passes, run, self.graph.passes, states, grad_factor)

    def _run_passes(
        self, run: Callable[[Pass], list[Any]], passes: Sequence[Pass], states: list[Any], grad_factor: Any
    ) -> None:
        like = self.watch.params[0]
        for one_pass in passes:
            for reduction, totals in zip(one_pass.reductions, run(one_pass), strict=True):
                if holders := holders_of(like):
                    holders.reduce(torch.as_tensor(totals), reduction.op)
            if self.stack and any(operand.name == WORKSPACE for operand in one_pass.stores):
                with torch.no_grad():
                    self.stack.transform(self.stack.tensor, like, states, grad_factor)

    def _called(self, states: list[Any]) -> dict[str, list[float]]:
        """A function of the step is given ints on every device, so on a GPU this waits for the counters."""
        if self._repeats is None or "step" not in self.form.counters:
            return {}
        if is_capturing(self.device):
            raise RuntimeError("a function of the step cannot be captured; use one from nesterov.schedules")
        taken = numbers_of([held["step"] for held in states])
        steps = [int(count) + 1 + repeats for count, repeats in zip(taken, self._repeats, strict=True)]
        return called(self.recipe.formula, self.recipe.functions, steps)

    def _dropping_counts(self, states: list[Any]) -> list[Write]:
        return [partial(held.pop, "step", None) for held in states] if self.drops_count else []
