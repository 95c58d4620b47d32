"""Parameters that share one kernel call, and the checks that make raw addresses safe.

Nothing from an earlier step is trusted. Before each call every tensor is fetched again from where the user
can replace it, and its address is read again. Its type, dtype, device, sizes and strides must be as planned.
"""

from collections.abc import Mapping, Sequence
from operator import call, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from nesterov.kernels.graph import PRESENT, Operand, Scope, trace
from nesterov.kernels.step import sum_of_squares
from nesterov.rules import Hyper

from . import _backends
from ._momenta import momenta
from ._recipe import dtype_name
from ._row import Row
from ._views import is_backed, is_sharded, local, placements, real

_address = Tensor.data_ptr


def _guard(*tensors: Tensor) -> Any:
    """A check, in one native call, that other tensors have the same metadata as these."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _expected_grad(row: Row) -> Tensor:
    return local(row.param.detach() if row.grad is None else row.grad)


def is_resident(number: Any) -> bool:
    """Whether a hyperparameter lives on an accelerator, where a kernel reads it in place."""
    return isinstance(number, Tensor) and not number.is_cpu


def signature(row: Row, numbers: Sequence[Any]) -> tuple[Operand, ...]:
    tensors = {"grad": _expected_grad(row), **row.tensors()}
    operands = [Operand(name, dtype_name(t.dtype.to_real()), row.scope(name)) for name, t in tensors.items()]
    by_value = ["ordinal"] if "step" in tensors else ["ordinal", "step"]
    for name, number in zip(Hyper._fields, numbers, strict=True):
        if is_resident(number) and number.device == row.param.device:
            operands.append(Operand(name, dtype_name(number.dtype), Scope.SCALAR))
        else:
            by_value.append(name)
    scratch = ["grad_factor"] if row.recipe.schedule is None else ["grad_factor", "mu", "mu_next"]
    operands += [Operand(name, "float64", Scope.SCALAR) for name in scratch]
    return (*operands, *[Operand(name, "float64", Scope.NUMBER) for name in by_value])


def norm_signature(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    return operands[0], Operand("share", "float64", Scope.NUMBER), Operand("sum", "float64", Scope.CHUNK)


class FusedRows:
    """Rows with one recipe, one signature and one device. It keeps no gradient or state alive."""

    def __init__(self, rows: Sequence[Row], operands: tuple[Operand, ...], first_ordinal: int) -> None:
        recipe, self.device = rows[0].recipe, rows[0].param.device
        self.params = [row.param for row in rows]
        self._positions = [row.position for row in rows]
        groups, self._group_of_row = np.unique([row.group for row in rows], return_inverse=True)
        self._groups: list[int] = groups.tolist()
        self._sizes = [real(local(param)).numel() for param in self.params]
        self._sharded = any(map(is_sharded, self.params))
        self._schedule, self._norm_operands = recipe.schedule, norm_signature(operands)
        self._by_address = {o.name for o in operands if o.scope == Scope.SCALAR}
        backend = _backends.backend_for(self.device)
        assert backend is not None
        self._new_batch = backend.batch
        self._batch = backend.batch(trace(recipe.program, operands), self._sizes)
        self._norm_batch: _backends.Batch | None = None
        self._norm_staged: tuple[list[int], list[bool] | int] | None = None
        table = self._batch.table

        names = ["weight", *rows[0].buffers]
        self._state_getters = [itemgetter(name) for name in names[1:]]
        tensors = self._gather([row.state for row in rows])
        self._names, self._same_tensors = names, _guard(*tensors)
        self.lengths, self.moved = [tensor.nbytes for tensor in tensors], False
        self._point_at([*map(_address, tensors)])

        grads = [_expected_grad(row) for row in rows]
        self._same_grads, self._same_grad = _guard(*grads), [*map(_guard, grads)]
        self._grad_addresses: list[int] = []
        self._present: list[bool] | int = 1
        self._updated = self.params

        table["ordinal"] = [first_ordinal + position for position in self._positions]
        self._first_run_is_special = "step" not in names
        if self._first_run_is_special:
            table["step"] = [row.started for row in rows]
        self._grad_factor = torch.ones((), dtype=torch.float64, device=self.device)
        table["grad_factor"], self._scaled = self._grad_factor.data_ptr(), False
        if self._schedule is not None:
            self._momenta = torch.zeros((2, len(rows)), dtype=torch.float64, device=self.device)
            table["mu"], table["mu_next"] = (row.data_ptr() + 8 * np.arange(len(rows)) for row in self._momenta)

    def _gather(self, states: list[Any]) -> list[Tensor]:
        tensors = self.params.copy()
        for getter in self._state_getters:
            tensors += map(getter, states)
        return [*map(local, tensors)] if self._sharded else tensors

    def _point_at(self, addresses: list[int]) -> None:
        self.addresses, count = addresses, len(self.params)
        for row, name in enumerate(self._names):
            self._batch.table[name] = addresses[row * count : (row + 1) * count]

    def set_number(self, name: str, per_group: Sequence[Any]) -> None:
        read = _address if name in self._by_address else float
        values = [*map(read, map(per_group.__getitem__, self._groups))]
        self._batch.table[name] = values[0] if len(values) == 1 else np.array(values)[self._group_of_row]

    def stage(self, state: Mapping[Tensor, Any], all_grads: list[Any]) -> bool:
        """Point the kernel at this step's gradients. False means that the plan no longer holds."""
        states: list[Any] = [*map(state.get, self.params)] if self._state_getters else []
        try:
            tensors = self._gather(states)
        except (KeyError, TypeError):
            return False
        if not self._same_tensors(*tensors):
            return False
        if (addresses := [*map(_address, tensors)]) != self.addresses:  # as offloading does at every step
            if not all(
                is_backed(t, t.nbytes)
                for t, new, old in zip(tensors, addresses, self.addresses, strict=True)
                if new != old
            ):
                return False
            self._point_at(addresses)
            self.moved = True

        grads = all_grads if len(all_grads) == len(self.params) else [*map(all_grads.__getitem__, self._positions)]
        if self._sharded:
            if any(g is not None and placements(g) != placements(p) for g, p in zip(grads, self.params, strict=True)):
                return False
            grads = [*map(local, grads)]
        if not self._stage_grads(grads):
            return False

        if self._schedule is not None:
            values = momenta(self._schedule, [*map(itemgetter("step"), states)])
            if isinstance(values, Tensor):
                self._momenta.copy_(values)
            else:
                self._momenta.numpy()[:] = values
        return True

    def _stage_grads(self, grads: list[Any]) -> bool:
        present: list[bool] | int = 1
        if self._same_grads(*grads):
            addresses = [*map(_address, grads)]
        else:  # some may only be missing, as with the experts of a mixture
            present = [grad is not None for grad in grads]
            if [*map(call, self._same_grad, grads)] != present:
                return False
            addresses = [0 if grad is None else _address(grad) for grad in grads]
        if addresses != self._grad_addresses or present != self._present:
            if 0 in addresses and any(g is not None and g.numel() and not _address(g) for g in grads):
                return False  # a storage was freed
            self._batch.table["grad"] = self._grad_addresses = addresses
            if present != self._present:
                self._batch.table[PRESENT.name] = self._present = present
                self._updated = [p for p, grad in zip(self.params, grads, strict=True) if grad is not None]
        return True

    def sum_of_squares(self, shares: Sequence[float]) -> Tensor:
        """One read-only pass over the staged gradients. `shares` has an entry for every position."""
        if self._norm_batch is None:
            self._norm_batch = self._new_batch(trace(sum_of_squares, self._norm_operands), self._sizes)
            table = self._norm_batch.table
            self._sums = torch.zeros(len(table.chunks), dtype=torch.float64, device=self.device)
            table["sum"] = self._sums.data_ptr() + 8 * table.first_chunks
            table["share"] = [shares[position] for position in self._positions]
        if self._norm_staged != (staged := (self._grad_addresses, self._present)):
            self._norm_batch.table["grad"], self._norm_batch.table[PRESENT.name] = self._norm_staged = staged
        if self._present != 1:
            self._sums.zero_()
        self._norm_batch.run()
        return torch.as_tensor(self._sums.numpy().sum(), device="cpu") if self._sums.is_cpu else self._sums.sum()

    def run(self, grad_factor: Tensor | None) -> None:
        if grad_factor is not None:
            self._grad_factor.copy_(grad_factor.detach())
        elif self._scaled:
            self._grad_factor.fill_(1.0)
        self._scaled = grad_factor is not None
        self._batch.run()
        self.moved = False
        if self._first_run_is_special:
            self._batch.table["step"], self._first_run_is_special = 1, False
        torch.autograd.graph.increment_version(self._updated)


def are_disjoint(batches: Sequence[FusedRows]) -> bool:
    """Whether no two weights or state tensors overlap at their present addresses."""
    starts, lengths = np.concatenate([[batch.addresses, batch.lengths] for batch in batches], axis=1)
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    order = starts.argsort()
    return bool((np.diff(starts[order]) >= lengths[order][:-1]).all())
