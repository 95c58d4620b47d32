"""A call for one parameter whose gradient is sparse."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nesterov.kernels import cpu
from nesterov.kernels.graph import Graph, Pass
from nesterov.kernels.nodes import BLOCK, Operand, Scope
from nesterov.kernels.plain import PlainBatch
from nesterov.kernels.step import TOUCHED
from nesterov.kernels.storage import working_dtype
from nesterov.kernels.table import CHUNK

from .. import backends
from ..calls import Call, Entry, Write
from ..kernel_call import KernelCall
from ..member import Form
from ..plain_call import PlainCall
from ..recipe import Reading, Sparse
from ..state import State
from ..views import real
from .compact import Store, store_of
from .rows import Rows, listed, rows_of

_ZEROS, _ONES = np.zeros(CHUNK), np.ones(CHUNK, np.uint8)


def _sweeps(form: Form) -> bool:
    """Whether rows without a gradient change too."""
    recipe = form.recipe
    has_momentum = recipe.sparse is Sparse.AT_REST and recipe.buffers.moments and not _compact(form)
    return bool(recipe.sparse is Sparse.AS_ZEROS or has_momentum or recipe.buffers.averaged or recipe.differentiable)


def _compact(form: Form) -> str | None:
    return form.sparse.compact if form.sparse else None


def operands_beside(form: Form) -> tuple[Operand, ...]:
    """What a step on a sparse gradient has beyond the weight and its dense state."""
    weight, name = form.operands[0].dtype, _compact(form)
    compact = [form.recipe.buffers.beside(weight, False)[name]] if name else []
    is_masked = form.recipe.sparse is Sparse.LAZY and (form.coded or _sweeps(form))
    return *compact, *[TOUCHED] * bool(is_masked), Operand("grad", working_dtype(weight), Scope.ELEMENT)


class _Staged(NamedTuple):
    by_name: Any  # of the plain path
    states: list[Any]
    rows: Any
    held: Any  # the weight and its state, so that no other thread can free them


class _SparseCall(Call):
    @property
    def _dtype(self) -> torch.dtype:
        return torch.float64 if self.form.operands[0].dtype == "float64" else torch.float32

    def _gradient(self, state: State, all_grads: list[Any]) -> Any:
        grad, sparse = all_grads[self.positions[0]], self.form.sparse
        return grad if sparse and sparse.fits(grad, state.get(self.watch.params[0], {})) else None

    def measure(self, staged: _Staged) -> list[Any]:
        if self.graph.measure is None:
            return []
        with torch.set_grad_enabled(self.recipe.differentiable):
            values = staged.rows.summed.reshape(-1)
            return PlainBatch([len(values)], [(0,)], self.device).run(self.graph.measure, {"grad": [values]})


class _Pieces(NamedTuple):
    pieces: NDArray[np.int64]
    summed: Any  # the gradient's values, if its norm is needed
    kept: Any  # what the pieces point at
    afterwards: list[Write]


class SparseKernelCall(_SparseCall, KernelCall):
    """The kernel is given pieces of the weight, each with the address of its gradient."""

    def __init__(self, entry: Entry, graph: Graph) -> None:
        self._carried = operands_beside(entry.member.form)
        team = backends.torch_team().in_this_process()
        scattered = partial(cpu.ScatteredBatch, carried=self._carried, team=team)
        backend = backends.Backend("cpu", lambda whole, *sized: scattered(replace(whole, measure=None), *sized))
        KernelCall.__init__(self, [entry], graph, None, backend)
        self._sweeps = _sweeps(self.form)

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        if (grad := self._gradient(state, all_grads)) is None:
            return None
        if (fetched := super().stage(state, [], readings)) is None:
            return None
        return _Staged(None, fetched[2], self._pieces(grad, state), fetched)

    def _pieces(self, grad: Tensor, state: State) -> _Pieces:
        entries, afterwards = listed(grad, self._dtype, self.positions[0]), list[Write]()
        summed = entries.summed() if self.graph.measure or self.form.coded else None
        width, columns = entries.values.shape[1], {}
        if summed is not None and self.form.coded:
            blocks, values, touched = kept = summed.in_blocks()
            ids, width, places = blocks.numpy(), BLOCK, np.arange(len(blocks)) * BLOCK
            columns = {
                "grad": places * values.element_size() + values.data_ptr(),
                TOUCHED.name: places + touched.data_ptr(),
            }
        else:
            ids, (addresses, kept) = entries.ids, entries.addresses()
            columns = {"grad": addresses, TOUCHED.name: np.full(len(ids), _ONES.ctypes.data)}
        if name := _compact(self.form):
            table, dtype = self.watch.params[0], getattr(torch, self._carried[0].dtype)
            held = state.setdefault(table, {})
            store, count = store_of(held.get(name)) or (Store(table, dtype), 0)
            slots, count = store.slots_for(ids, count)
            (ids, columns[name]), columns["grad"] = store.rows(count), np.full(count, _ZEROS.ctypes.data)
            columns["grad"][slots] = addresses
            afterwards.append(partial(held.__setitem__, name, store.shown(count)))

        pieces = np.empty((len(ids), 2 + len(self._carried)), np.int64)
        pieces[:, 0] = ids * width
        pieces[:, 1] = np.minimum(width, self.form.length - pieces[:, 0]) if self.form.coded else width
        for place, operand in enumerate(self._carried, 2):
            pieces[:, place] = columns[operand.name]
        if self._sweeps:
            pieces = np.concatenate([pieces, _gaps(pieces, self.form.length)])
        return _Pieces(pieces, summed and summed.values, kept, afterwards)

    def prepare(self, staged: Any, grad_factor: Any, deferred: Any) -> list[Write]:
        self._runner(staged, grad_factor)
        pieces = staged.rows.pieces
        threads = backends.threads_for(int(pieces[:, 1].sum()))
        assert isinstance(self._batch, cpu.ScatteredBatch)
        return [
            self._batch.launcher_for(pieces, threads),
            *staged.rows.afterwards,
            *self._dropping_counts(staged.states),
        ]


def _gaps(pieces: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """Pieces for all that these ascending ones leave out, with zeros for their gradient and their mask."""
    starts, ends = np.append(0, pieces[:, 0] + pieces[:, 1]), np.append(pieces[:, 0], length)
    counts = -((starts - ends) // CHUNK)
    gap = np.repeat(np.arange(len(counts)), counts)
    gaps = np.full((len(gap), pieces.shape[1]), _ZEROS.ctypes.data)
    gaps[:, 0] = starts[gap] + (np.arange(len(gap)) - (np.cumsum(counts) - counts)[gap]) * CHUNK
    gaps[:, 1] = np.minimum(CHUNK, ends[gap] - gaps[:, 0])
    return gaps


class _Gathered(NamedTuple):
    rows: Rows
    grad: Tensor

    @property
    def summed(self) -> Tensor:
        return real(self.grad.to_dense()) if self.grad.requires_grad else self.rows.values


class SparsePlainCall(_SparseCall, PlainCall):
    """Gathers the rows or the blocks, steps them as one dense tensor, and puts them back."""

    def __init__(self, entry: Entry, graph: Graph, overlaps: bool) -> None:
        PlainCall.__init__(self, [entry], graph, None, overlaps)
        has_blocks_in_rows = all(tensor.is_contiguous() for tensor in entry.tensors)
        self._is_whole = _sweeps(self.form) or (bool(self.form.coded) and not has_blocks_in_rows)

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        if (grad := self._gradient(state, all_grads)) is None or (inputs := super().stage(state, [], readings)) is None:
            return None
        rows = rows_of(grad, self._dtype, self.positions[0])
        return _Staged(inputs.by_name, inputs.states, _Gathered(rows, grad), None)

    def _run(self, staged: Any, deferred: Any, one_pass: Pass) -> list[Tensor]:
        inputs = staged.by_name
        rows, grad = staged.rows
        index: Any = (
            torch.unravel_index(rows.ids, grad.shape[: grad.sparse_dim()]) if grad.sparse_dim() != 1 else rows.ids
        )
        (weight,) = inputs["weight"]
        by_row = rows.values.view(len(rows.ids), *weight.shape[grad.sparse_dim() :])
        if self._is_whole:
            dense, touched = torch.zeros_like(weight, dtype=self._dtype), torch.zeros_like(weight, dtype=torch.uint8)
            dense[index], touched[index] = by_row, 1
            dense = staged.rows.summed if grad.requires_grad else dense
            inputs |= {"grad": [dense], TOUCHED.name: [touched]}
            return super()._run(staged, None, one_pass)

        arrays = {o: inputs[o.name][0] for o in self.form.operands if o.scope > Scope.SCALAR}
        places, given = dict.fromkeys(arrays, index), {"grad": [by_row]}
        if self.form.coded:
            blocks, values, touched = rows.in_blocks()
            elements = (blocks[:, None] * BLOCK + torch.arange(BLOCK, device=self.device)).flatten()
            elements = elements[elements < weight.numel()]
            arrays = {operand: tensor.view(-1) for operand, tensor in arrays.items()}
            places = {operand: blocks if operand.scope == Scope.BLOCK else elements for operand in arrays}
            given = {"grad": [values[: len(elements)]], TOUCHED.name: [touched[: len(elements)]]}
        with torch.no_grad():
            gathered = {operand.name: [tensor[places[operand]]] for operand, tensor in arrays.items()}
            (part,) = gathered["weight"]
            PlainBatch([part.numel()], [tuple(range(part.dim()))], self.device).run(one_pass, inputs | gathered | given)
            for operand, tensor in arrays.items():
                tensor[places[operand]] = gathered[operand.name][0]
        return []
