"""A call on the plain path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nesterov.kernels.graph import GRAD_FACTOR, WORKSPACE, Graph, Pass
from nesterov.kernels.plain import Deferred, PlainBatch
from nesterov.kernels.storage import scale_name

from .calls import Call, Entry, Stack, Write
from .recipe import Reading
from .state import State
from .views import real


class Inputs(NamedTuple):
    by_name: dict[str, Any]
    states: list[Any]


class PlainCall(Call):
    """For entries of one group. If its tensors overlap others, it has just one, and calls keep torch's order."""

    def __init__(self, entries: Sequence[Entry], graph: Graph, stack: Stack | None, overlaps: bool) -> None:
        super().__init__(entries, graph, stack)
        forms, self._group = [entry.member.form for entry in entries], entries[0].group
        self._batch = PlainBatch([form.length for form in forms], [form.order for form in forms], self.device)
        self._fixed = {**self._constants, "ordinal": self.positions, WORKSPACE: stack and stack.slots}
        self._settings = [o.name for o in self.recipe.settings() if o.name not in self.recipe.tensor_settings]
        count = len(entries)
        self._slices = {o.name: slice(at * count, (at + 1) * count) for at, o in enumerate(self.form.operands)}
        self._overlaps, self._is_complex = overlaps, any(entry.param.is_complex() for entry in entries)
        self._restarts = bool(entries[0].is_unstarted and entries[0].repeats and self.recipe.restarts_repeats)

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        if (fetched := self.watch.fetch(state, all_grads)) is None:
            return None
        held, grads, states, addresses = fetched
        if self.form.is_plain_memory and not self._overlaps and not self.watch.are_apart(grads, addresses):
            return None
        tensors, reading = held + grads, readings[self._group]
        if self._is_complex:
            with torch.set_grad_enabled(self.recipe.differentiable):
                tensors = [*map(real, tensors)]
        inputs: dict[str, Any] = {name: tensors[own] for name, own in self._slices.items()}
        for name in self.form.coded:  # their versions tell a step's writes from the user's
            for part in (name, scale_name(name)):
                inputs[part] = [tensor.data for tensor in inputs[part]]
        inputs.update(zip(self._settings, reading.numbers, strict=True), **self._fixed, **self._called(states))
        for name, tensor in reading.tensors.items():
            with torch.set_grad_enabled(self.recipe.differentiable):
                inputs[name] = tensor.to(torch.float64)
        return Inputs(inputs, states)

    def _runner(self, staged: Any, grad_factor: Any, deferred: Any = None) -> Callable[[Pass], list[Any]]:
        staged.by_name[GRAD_FACTOR.name] = (
            grad_factor.to(self.device) if isinstance(grad_factor, Tensor) else grad_factor
        )
        return partial(self._run, staged, deferred)

    def _run(self, staged: Any, deferred: list[Deferred] | None, one_pass: Pass) -> list[Tensor]:
        inputs = staged.by_name
        with torch.set_grad_enabled(self.recipe.differentiable):
            if self._restarts:
                self._restarts = False
                for name in inputs.keys() & {"step", *self.recipe.buffers.moments}:
                    inputs[name][0].zero_()
            totals = self._batch.run(one_pass, inputs, deferred)
        for reduction, total in zip(one_pass.reductions, totals, strict=True):
            inputs[reduction.total.name] = total
        return totals

    def prepare(self, staged: Any, grad_factor: Any, deferred: Any) -> list[Write]:
        may_wait = len(self.graph.passes) == 1 and not (self._overlaps or self.recipe.differentiable)
        run = self._runner(staged, grad_factor, deferred if may_wait else None)
        return [self._all_passes(run, staged.states, grad_factor), *self._dropping_counts(staged.states)]
