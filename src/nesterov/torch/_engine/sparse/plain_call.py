"""A call on the plain path for one parameter whose gradient is sparse."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nesterov.kernels.graph import Graph, Pass
from nesterov.kernels.nodes import BLOCK, Scope
from nesterov.kernels.plain import PlainBatch
from nesterov.kernels.step import TOUCHED

from ..calls import Entry
from ..plain_call import PlainCall
from ..recipe import Reading
from ..state import State
from ..views import real
from .calls import SparseCall, sweeps
from .rows import Rows, rows_of


class _Staged(NamedTuple):
    by_name: dict[str, Any]
    states: list[Any]
    rows: Rows
    grad: Tensor


class SparsePlainCall(SparseCall, PlainCall):
    """Gathers the rows or the blocks, steps them as one dense tensor, and puts them back."""

    def __init__(self, entry: Entry, graph: Graph, overlaps: bool) -> None:
        PlainCall.__init__(self, [entry], graph, None, overlaps)
        has_blocks_in_rows = all(tensor.is_contiguous() for tensor in entry.tensors)
        self._is_whole = sweeps(self.form) or (bool(self.form.coded) and not has_blocks_in_rows)

    def stage(self, state: State, all_grads: list[Any], readings: list[Reading]) -> Any:
        if (grad := self._gradient(state, all_grads)) is None or (inputs := super().stage(state, [], readings)) is None:
            return None
        rows = rows_of(grad, self._dtype, self.positions[0])
        return _Staged(inputs.by_name, inputs.states, rows, grad)

    def _summed(self, staged: _Staged) -> Tensor:
        return real(staged.grad.to_dense()) if staged.grad.requires_grad else staged.rows.values

    def _run(self, staged: Any, deferred: Any, one_pass: Pass) -> list[Tensor]:
        inputs = staged.by_name
        rows, grad = staged.rows, staged.grad
        index: Any = (
            torch.unravel_index(rows.ids, grad.shape[: grad.sparse_dim()]) if grad.sparse_dim() != 1 else rows.ids
        )
        (weight,) = inputs["weight"]
        by_row = rows.values.view(len(rows.ids), *weight.shape[grad.sparse_dim() :])
        if self._is_whole:
            dense, touched = torch.zeros_like(weight, dtype=self._dtype), torch.zeros_like(weight, dtype=torch.uint8)
            dense[index], touched[index] = by_row, 1
            dense = self._summed(staged) if grad.requires_grad else dense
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
