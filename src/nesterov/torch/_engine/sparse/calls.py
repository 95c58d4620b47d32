"""A call for one parameter whose gradient is sparse."""

from collections.abc import Callable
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
from ..calls import Call, Entry, Staged
from ..kernel_call import KernelCall
from ..member import Member, sparse_form
from ..plain_call import PlainCall
from ..recipe import Reading, Sparse
from ..state import State
from ..views import real
from .compact import Store, store_of
from .rows import Rows, listed, rows_of

_ZEROS, _ONES = np.zeros(CHUNK), np.ones(CHUNK, np.uint8)


def _sweeps(member: Member) -> bool:
    """Whether rows without a gradient change too."""
    recipe = member.recipe
    has_momentum = recipe.sparse is Sparse.AT_REST and recipe.buffers.moments and not member.compact
    return bool(recipe.sparse is Sparse.AS_ZEROS or has_momentum or recipe.buffers.averaged or recipe.differentiable)


def operands_beside(member: Member) -> tuple[Operand, ...]:
    """What a step on a sparse gradient has beyond the weight and its dense state."""
    weight = member.operands[0].dtype
    compact = [member.recipe.buffers.beside(weight, False)[member.compact]] if member.compact else []
    is_masked = member.recipe.sparse is Sparse.LAZY and (member.coded() or _sweeps(member))
    return *compact, *[TOUCHED] * bool(is_masked), Operand("grad", working_dtype(weight), Scope.ELEMENT)


class _SparseCall(Call):
    def _watch(self, entry: Entry) -> None:
        self._member, self._position = entry.member, entry.position
        self._dtype = getattr(torch, working_dtype(entry.member.operands[0].dtype))
        self._is_masked = TOUCHED in self.graph.operands

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Staged | None:
        grad = all_grads[self._position]
        if sparse_form(grad) != self._member.sparse_form or not self._member.has_its_compact(
            state.get(self.params[0], {})
        ):
            return None
        staged = super().stage(state, [], readings)
        return staged and staged._replace(rows=self._staged_rows(grad, state))

    def _staged_rows(self, grad: Tensor, state: State) -> Any:
        raise NotImplementedError

    def measure(self, staged: Staged) -> list[Any]:
        if self.graph.measure is None:
            return []
        with torch.set_grad_enabled(self.recipe.differentiable):
            values = staged.rows.summed.reshape(-1)
            return PlainBatch([len(values)], [(0,)], self.device).run(self.graph.measure, {"grad": [values]})


class _Pieces(NamedTuple):
    pieces: NDArray[np.int64]
    summed: Any  # the gradient's values, if its norm is needed
    kept: Any  # what the pieces point at
    afterwards: list[Callable[[], object]]


class SparseKernelCall(_SparseCall, KernelCall):
    """The kernel is given pieces of the weight, each with the address of its gradient."""

    def __init__(self, entry: Entry, graph: Graph) -> None:
        self._carried = operands_beside(entry.member)
        team = backends.torch_team().in_this_process()
        scattered = partial(cpu.ScatteredBatch, carried=self._carried, team=team)
        backend = backends.Backend("cpu", lambda whole, *sized: scattered(replace(whole, measure=None), *sized))
        KernelCall.__init__(self, [entry], graph, None, backend)
        self._watch(entry)
        self._length = entry.member.length

    def _staged_rows(self, grad: Tensor, state: State) -> _Pieces:
        entries, afterwards = listed(grad, self._dtype, self._position), []
        summed = entries.summed() if self.graph.measure or self._member.coded() else None
        width, columns = entries.values.shape[1], {}
        if summed is not None and self._member.coded():
            blocks, values, touched = kept = summed.in_blocks()
            ids, width, places = blocks.numpy(), BLOCK, np.arange(len(blocks)) * BLOCK
            columns = {
                "grad": places * values.element_size() + values.data_ptr(),
                TOUCHED.name: places + touched.data_ptr(),
            }
        else:
            ids, (addresses, kept) = entries.ids, entries.addresses()
            columns = {"grad": addresses, TOUCHED.name: np.full(len(ids), _ONES.ctypes.data)}
        if name := self._member.compact:
            held = state.setdefault(self.params[0], {})
            store, count = store_of(held.get(name)) or (
                Store(self.params[0], getattr(torch, self._carried[0].dtype)),
                0,
            )
            slots, count = store.slots_for(ids, count)
            (ids, columns[name]), columns["grad"] = store.rows(count), np.full(count, _ZEROS.ctypes.data)
            columns["grad"][slots] = addresses
            afterwards.append(partial(held.__setitem__, name, store.shown(count)))

        pieces = np.empty((len(ids), 2 + len(self._carried)), np.int64)
        pieces[:, 0] = ids * width
        pieces[:, 1] = np.minimum(width, self._length - pieces[:, 0]) if self._member.coded() else width
        for place, operand in enumerate(self._carried, 2):
            pieces[:, place] = columns[operand.name]
        if _sweeps(self._member):
            pieces = np.concatenate([pieces, _gaps(pieces, self._length)])
        return _Pieces(pieces, summed and summed.values, kept, afterwards)

    def prepare(self, staged: Staged, grad_factor: Any, deferred: Any = None) -> list[Callable[[], object]]:
        self._runner(staged, grad_factor)
        pieces = staged.rows.pieces
        threads = backends.threads_for(int(pieces[:, 1].sum()))
        return [self._batch.launcher_for(pieces, threads), *staged.rows.afterwards]  # type: ignore[attr-defined]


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
        self._watch(entry)
        has_blocks_in_rows = all(tensor.is_contiguous() for tensor in entry.tensors)
        self._is_whole = _sweeps(entry.member) or (bool(entry.member.coded()) and not has_blocks_in_rows)

    def _staged_rows(self, grad: Tensor, state: State) -> _Gathered:
        return _Gathered(rows_of(grad, self._dtype, self._position), grad)

    def _run(self, staged: Staged, inputs: dict[str, Any], deferred: Any, one_pass: Pass) -> list[Tensor]:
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
            return super()._run(staged, inputs | {"grad": [dense], TOUCHED.name: [touched]}, None, one_pass)

        arrays = {o: inputs[o.name][0] for o in self._member.operands if o.scope > Scope.SCALAR}
        places, given = dict.fromkeys(arrays, index), {"grad": [by_row]}
        if self._member.coded():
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
