"""A call of compiled kernels."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from nesterov._torch_compat import FOREACH
from nesterov.kernels.graph import GRAD_FACTOR, WORKSPACE, Graph, Pass

from .backends import Backend
from .calls import Call, Entry, Stack, Write
from .member import Member
from .recipe import Reading
from .state import State
from .watch import Fetched, Watch


class KernelCall(Call):
    def __init__(self, entries: Sequence[Entry], graph: Graph, stack: Stack | None, backend: Backend) -> None:
        super().__init__(entries, graph, stack)
        places = {group: place for place, group in enumerate(dict.fromkeys(entry.group for entry in entries))}
        self._groups, groups = [*places], [places[entry.group] for entry in entries]
        self._batch = backend.batch(graph, [entry.member.form.length for entry in entries], groups)
        self.is_native, table = self._batch.is_native and not stack, self._batch.table
        self._write_places = table.writer("weight", *self.form.arrays, *self.form.counters), table.writer("ordinal")
        self._write_grads = table.writer("grad") if self.form.has_grad else lambda: None
        self._write_table()
        for name, numbers in self._constants.items():
            table[name] = numbers
        if stack:
            table[WORKSPACE] = [*map(Tensor.data_ptr, stack.slots)]
        self._written: list[Reading] | None = None
        self._tensor_settings = {name: self._room_for(name, groups) for name in self.recipe.tensor_settings}
        self._launch = [self._batch.launcher(graph.passes[-1])]
        self._is_one_launch = len(graph.passes) == 1 and not self.drops_count

    def _write_table(self) -> None:
        write_addresses, write_ordinals = self._write_places
        write_addresses(*self.watch.addresses)
        write_ordinals(*self.positions)

    def point_at(self, members: list[Member], params: list[Tensor], positions: list[int]) -> None:
        """Take on other parameters that have the same forms and groups."""
        self.positions, self.watch = positions, Watch(members, params, positions, self.watch.is_like)
        self._write_table()

    def _room_for(self, name: str, groups: list[int]) -> list[Tensor]:
        """The kernel reads a setting from a float64 copy, which a CUDA graph makes again at each replay."""
        with torch.inference_mode(False):
            copies = [*torch.zeros(len(self._groups), dtype=torch.float64, device=self.device)]
        self._batch.table[name] = [copies[group].data_ptr() for group in groups]
        return copies

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        if (fetched := self.watch.fetch(state, all_grads)) is None:
            return None
        _, grads, states, addresses = fetched
        if not self.watch.are_apart(grads, addresses):
            return None
        self._write_grads(*addresses)
        if self._repeats is not None:
            for name, numbers in self._called(states).items():
                self._batch.table[name] = numbers
        if readings is not self._written:
            self._written, own = None, [*map(readings.__getitem__, self._groups)]
            self._batch.table.write_settings(*chain.from_iterable(map(_numbers_of, own)))
            for name, copies in self._tensor_settings.items():
                FOREACH["copy_"](copies, [reading.tensors[name].detach() for reading in own])
            self._written = readings
        return fetched

    def _runner(self, staged: Any, grad_factor: Any) -> Callable[[Pass], list[Any]]:
        if isinstance(grad_factor, float):
            self._batch.scratch[GRAD_FACTOR][:] = float(grad_factor)
        elif grad_factor is not None:
            torch.as_tensor(self._batch.scratch[GRAD_FACTOR], device=self.device).copy_(grad_factor.detach())
        return self._batch.run

    def prepare(self, staged: Fetched, grad_factor: Any, deferred: Any) -> list[Write]:
        if grad_factor is None and self._is_one_launch:
            return self._launch
        run, passes, states = self._runner(staged, grad_factor), self.graph.passes, staged[2]
        if self.stack:  # the next call takes over the workspace
            return [self._all_passes(run, states, grad_factor)]
        self._run_passes(run, passes[:-1], states, grad_factor)
        return self._launch + self._dropping_counts(states)


_numbers_of = attrgetter("numbers")
