"""A call of the CPU's kernel for one parameter whose gradient is sparse."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nesterov.kernels import cpu
from nesterov.kernels.cpu import Piece
from nesterov.kernels.graph import Graph
from nesterov.kernels.step import TOUCHED
from nesterov.kernels.table import CHUNK

from .. import backends
from ..calls import Entry, Write
from ..kernel_call import KernelCall
from ..recipe import Reading
from ..state import State
from ..views import dtype_name, real
from .calls import SparseCall, compact_moment, operands_beside, sweeps
from .compact import Store, store_of
from .rows import check_ids, entries_of

_ZEROS, _ONES = np.zeros(CHUNK), np.ones(CHUNK, np.uint8)


class _Staged(NamedTuple):
    pieces: int  # how many the gradient names
    states: list[Any]
    kept: Any  # all that the kernel reaches, so that no other thread can free it


class SparseKernelCall(SparseCall, KernelCall):
    """The kernel is given pieces of the weight, each with the address of its gradient."""

    def __init__(self, entry: Entry, graph: Graph) -> None:
        form, team = entry.member.form, backends.torch_team().in_this_process()
        self._sweeps, self._compact = sweeps(form), compact_moment(form)
        carried = tuple(
            (operand.name, {"grad": Piece.GRAD, TOUCHED.name: Piece.MASK}.get(operand.name, Piece.MOMENT))
            for operand in operands_beside(form)
        )
        scattered = partial(cpu.ScatteredBatch, carried=carried, team=team)
        backend = backends.Backend("cpu", lambda whole, *sized: scattered(replace(whole, measure=None), *sized))
        KernelCall.__init__(self, [entry], graph, None, backend)
        assert form.sparse is not None
        shape, dims = real(entry.param).shape, form.sparse.described.sparse_dims
        rows, width = math.prod(shape[:dims]), math.prod(shape[dims:])
        self._collector = cpu.Collector(rows, width, dtype_name(self._dtype), bool(form.coded), bool(graph.measure))

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        if (grad := self._gradient(state, all_grads)) is None:
            return None
        if (fetched := super().stage(state, [], readings)) is None:
            return None
        ids, values = entries_of(grad, self._dtype, self.positions[0])
        if (count := self._collector.collect(ids.data_ptr(), values.data_ptr(), ids.numel())) < 0:
            check_ids(grad, self.positions[0])
        held = [state.setdefault(self.watch.params[0], {})] if self._compact else fetched[2]
        return _Staged(count, held, (fetched, values))

    def _summed(self, staged: _Staged) -> Tensor:
        return torch.from_numpy(self._collector.sums[: staged.pieces])

    def prepare(self, staged: Any, grad_factor: Any, deferred: Any) -> list[Write]:
        self._runner(staged, grad_factor)
        address, count, afterwards = self._collector.address, staged.pieces, self._dropping_counts(staged.states)
        if self._compact or self._sweeps:
            pieces = self._collector.pieces[:count]
            if self._compact:
                pieces, shown = self._with_stored_rows(pieces, staged.states[0].get(self._compact))
                afterwards.append(partial(staged.states[0].__setitem__, self._compact, shown))
            self._pieces = self._with_gaps(pieces) if self._sweeps else pieces
            address, count = self._pieces.ctypes.data, len(self._pieces)
        elements = self.form.length if self._sweeps else count * self._collector.piece_length
        assert isinstance(self._batch, cpu.ScatteredBatch)
        return [self._batch.launcher_for(address, count, backends.threads_for(elements)), *afterwards]

    def _with_stored_rows(self, named: NDArray[np.int64], moment: Any) -> tuple[NDArray[np.int64], Tensor]:
        """A piece for each row that has ever had a gradient, and the moment that shows them all."""
        dtype, width = getattr(torch, operands_beside(self.form)[0].dtype), self._collector.piece_length
        store, count = store_of(moment) or (Store(self.watch.params[0], dtype), 0)
        slots, count = store.slots_for(named[:, Piece.START] // width, count)
        ids, addresses = store.rows(count)
        pieces = np.empty((count, len(Piece)), np.int64)
        pieces[:, Piece.START], pieces[:, Piece.LENGTH] = ids * width, width
        pieces[:, Piece.GRAD], pieces[:, Piece.MOMENT] = _ZEROS.ctypes.data, addresses
        pieces[slots, Piece.GRAD] = named[:, Piece.GRAD]
        return pieces, store.shown(count)

    def _with_gaps(self, named: NDArray[np.int64]) -> NDArray[np.int64]:
        """Add pieces for all that these leave out, with zeros for their gradient and their mask."""
        named = named[np.argsort(named[:, Piece.START])]
        if not self.form.coded:
            named[:, Piece.MASK] = _ONES.ctypes.data
        starts = np.append(0, named[:, Piece.START] + named[:, Piece.LENGTH])
        ends = np.append(named[:, Piece.START], self.form.length)
        counts = -((starts - ends) // CHUNK)
        gap = np.repeat(np.arange(len(counts)), counts)
        gaps = np.full((len(gap), len(Piece)), _ZEROS.ctypes.data)
        gaps[:, Piece.START] = starts[gap] + (np.arange(len(gap)) - (np.cumsum(counts) - counts)[gap]) * CHUNK
        gaps[:, Piece.LENGTH] = np.minimum(CHUNK, ends[gap] - gaps[:, Piece.START])
        return np.concatenate([named, gaps])
