"""A call on the plain path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.graph import GRAD_FACTOR, WORKSPACE, Graph, Pass
from nesterov.kernels.plain import Deferred, PlainBatch
from nesterov.kernels.storage import scale_name

from .calls import Call, Entry, Stack, Staged
from .views import real


class PlainCall(Call):
    """For entries of one group. If its tensors overlap others, it has just one, and calls keep torch's order."""

    def __init__(self, entries: Sequence[Entry], graph: Graph, stack: Stack | None, overlaps: bool) -> None:
        super().__init__(entries, graph, stack)
        members, self._group = [entry.member for entry in entries], entries[0].group
        self._batch = PlainBatch([m.length for m in members], [m.order for m in members], self.device)
        self._fixed: dict[str, Any] = self._constants(entries) | ({WORKSPACE: stack.slots} if stack else {})
        self._settings = [o.name for o in self.recipe.settings() if o.name not in self.recipe.tensor_settings]
        self._overlaps, self._is_plain_memory = overlaps, members[0].is_plain_memory
        self._is_complex, self._codes = any(param.is_complex() for param in self.params), members[0].coded()
        self._restarts = bool(entries[0].is_unstarted and entries[0].repeats and self.recipe.restarts_repeats)

    def _accepts(self, staged: Staged, addresses: list[int], grads: list[Tensor]) -> bool:
        return self._overlaps or not self._is_plain_memory or super()._accepts(staged, addresses, grads)

    def _inputs(self, staged: Staged) -> dict[str, Any]:
        tensors, count, reading = staged.tensors, len(self.params), staged.readings[self._group]
        if self._is_complex:
            tensors = [*map(real, tensors)]
        inputs: dict[str, Any] = {name: tensors[at * count : (at + 1) * count] for at, name in enumerate(self._names)}
        for name in self._codes:  # their versions tell a step's writes from the user's
            inputs[name] = [codes.data for codes in inputs[name]]
            inputs[scale_name(name)] = [scales.data for scales in inputs[scale_name(name)]]
        inputs.update(zip(self._settings, reading.numbers, strict=True), **self._fixed, **staged.numbers)
        return inputs | {name: tensor.to(torch.float64) for name, tensor in reading.tensors.items()}

    def _runner(self, staged: Staged, grad_factor: Any, deferred: Any = None) -> Callable[[Pass], list[Any]]:
        with torch.set_grad_enabled(self.recipe.differentiable):
            inputs = self._inputs(staged) | {GRAD_FACTOR.name: grad_factor}
        return partial(self._run, staged, inputs, deferred)

    def _run(
        self, staged: Staged, inputs: dict[str, Any], deferred: list[Deferred] | None, one_pass: Pass
    ) -> list[Tensor]:
        with torch.set_grad_enabled(self.recipe.differentiable):
            if self._restarts:
                self._restarts = False
                for name in inputs.keys() & {"step", *self.recipe.buffers.moments}:
                    inputs[name][0].zero_()
            totals = self._batch.run(one_pass, inputs, deferred)
        inputs.update((each.total.name, total) for each, total in zip(one_pass.reductions, totals, strict=True))
        return totals

    def prepare(self, staged: Staged, grad_factor: Any, deferred: Any = None) -> list[Callable[[], object]]:
        may_wait = len(self.graph.passes) == 1 and not (self._overlaps or self.recipe.differentiable)
        run = self._runner(staged, grad_factor, deferred if may_wait else None)
        return [partial(self._run_passes, run, self.graph.passes)]
