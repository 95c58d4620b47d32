"""A call of compiled kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nesterov._torch_compat import FOREACH
from nesterov.kernels.graph import GRAD_FACTOR, WORKSPACE, Graph, Pass

from .backends import Backend
from .calls import Call, Entry, Stack, Staged
from .recipe import Reading


class KernelCall(Call):
    def __init__(self, entries: Sequence[Entry], graph: Graph, stack: Stack | None, backend: Backend) -> None:
        super().__init__(entries, graph, stack)
        places = {group: place for place, group in enumerate(dict.fromkeys(entry.group for entry in entries))}
        self._groups, groups = [*places], [places[entry.group] for entry in entries]
        self._batch = backend.batch(graph, [entry.member.length for entry in entries], groups)
        self.is_native, table = self._batch.is_native and not stack, self._batch.table
        table.writer(*self._names[: 1 + len(self._state_getters)])(*self._addresses)
        for name, numbers in self._constants(entries).items():
            table[name] = numbers
        if stack:
            table[WORKSPACE] = [*map(Tensor.data_ptr, stack.slots)]
        self._write_grads = table.writer("grad") if self._grad_positions else lambda: None
        self._written: list[Reading] | None = None
        self._tensor_settings = {name: self._room_for(name, groups) for name in self.recipe.tensor_settings}

    def _room_for(self, name: str, groups: list[int]) -> list[Tensor]:
        """The kernel reads a setting from a float64 copy, which a CUDA graph makes again at each replay."""
        with torch.inference_mode(False):
            copies = [*torch.zeros(len(self._groups), dtype=torch.float64, device=self.device)]
        self._batch.table[name] = [copies[group].data_ptr() for group in groups]
        return copies

    def _accepts(self, staged: Staged, addresses: list[int], grads: list[Tensor]) -> bool:
        if not super()._accepts(staged, addresses, grads):
            return False
        self._write_grads(*addresses)
        for name, numbers in staged.numbers.items():
            self._batch.table[name] = numbers
        if staged.readings is not self._written:
            self._written, own = None, [*map(staged.readings.__getitem__, self._groups)]
            self._batch.table.write_settings(*chain.from_iterable([reading.numbers for reading in own]))
            for name, copies in self._tensor_settings.items():
                FOREACH["copy_"](copies, [reading.tensors[name].detach() for reading in own])
            self._written = staged.readings
        return True

    def _runner(self, staged: Staged, grad_factor: Any) -> Callable[[Pass], list[Any]]:
        if isinstance(grad_factor, Tensor):
            torch.as_tensor(self._batch.scratch[GRAD_FACTOR], device=self.device).copy_(grad_factor.detach())
        elif grad_factor is not None:
            self._batch.scratch[GRAD_FACTOR][:] = float(grad_factor)
        return self._batch.run

    def prepare(self, staged: Staged, grad_factor: Any, deferred: Any = None) -> list[Callable[[], object]]:
        run, passes = self._runner(staged, grad_factor), self.graph.passes
        if self.stack:  # the next call takes over the workspace
            return [partial(self._run_passes, run, passes)]
        if len(passes) > 1:
            self._run_passes(run, passes[:-1])
        return [self._batch.launcher(passes[-1])]
