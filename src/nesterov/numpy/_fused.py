"""Binds NumPy arrays to the CPU kernel.

The kernel takes raw addresses. Those of weights and state are read once, from arrays that only this module
holds. A gradient's is read at every step. What the kernel cannot walk in place goes through a dense copy.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np

from nesterov.kernels import cpu
from nesterov.kernels.buffers import Buffers
from nesterov.kernels.graph import PRESENT, Operand, Scope, trace
from nesterov.kernels.step import Step

from ._memory import Array, Footprint, is_dense, pin

_DTYPES = ("float16", "float32", "float64", "complex64", "complex128")
_COPIED_BYTES = 32768  # a smaller gradient is copied in less time than it takes to ask for its address
_BYTES_PER_THREAD = 1 << 20  # with less, waking a Python thread costs more than it saves
_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


class Slot:
    """One weight, its state, and its column in a kernel's table."""

    def __init__(self, key: Any, weight: Any, buffers: Buffers) -> None:
        _check_weight(key, weight)
        self.key, self.weight, self._pin = key, weight, pin(weight)
        self.view = weight.view(np.ndarray)  # the user cannot change its shape, strides or dtype
        self.in_place = is_dense(self.view) and weight.dtype.isnative
        self.dense = self.view if self.in_place else np.empty_like(self.view, weight.dtype.name)
        self.shape = self.dense.shape

        self.state: dict[str, Array] = {}
        for name, buffer in buffers.beside(self.dense.real.dtype.name, quantizable=False).items():
            if buffer.scope == Scope.SCALAR:  # float32 would stop counting at 2^24, a minute's worth of steps
                self.state[name] = np.array(1.0 if name == "mu_product" else 0.0)
            else:
                self.state[name] = np.zeros_like(self.dense, np.result_type(self.dense, buffer.dtype))
        self.grad_dtype = np.result_type(self.dense, np.float32)
        self.momenta = np.zeros(2)
        self._grad_strides = np.empty_like(self.dense, self.grad_dtype).strides
        self._small = self.dense.nbytes < _COPIED_BYTES

    def operands(self) -> dict[Operand, Array]:
        """Complex numbers count as pairs of real ones."""
        arrays = {"weight": self.dense, **self.state}
        counters = {"step", "mu_product"}
        return {
            Operand("mu", "float64", Scope.SCALAR): self.momenta[:1],
            Operand("mu_next", "float64", Scope.SCALAR): self.momenta[1:],
            **{
                Operand(name, array.real.dtype.name, Scope.SCALAR if name in counters else Scope.ELEMENT): array
                for name, array in arrays.items()
            },
        }

    def join(self, grad_cell: Array, present_cell: Array, written: Footprint) -> None:
        self._grad_cell, self._present_cell = grad_cell.data, present_cell.view(np.float64).data
        self._written = written

    @cached_property
    def _scratch(self) -> tuple[Array, int]:
        array = np.empty_like(self.dense, self.grad_dtype)
        return array, array.ctypes.data

    def stage(self, grad: Any) -> None:
        """Point the kernel at a gradient, which the caller keeps alive. This changes no weight or state."""
        self._present_cell[0] = grad is not None
        if grad is None:
            return
        if not self.weight.flags.writeable:
            raise ValueError(f"weight {self.key!r} has become read-only; to leave it alone, pass None for it")
        address = None
        if type(grad) is not np.ndarray or grad.dtype is not self.grad_dtype or grad.shape != self.shape:
            grad = self._converted(grad)
        elif not self._small:
            address = self._address_in_place(grad)
        if address is None:
            scratch, address = self._scratch
            scratch[...] = grad
        self._grad_cell[0] = address

    def _address_in_place(self, grad: Array) -> int | None:
        address = grad.ctypes.data
        usable = grad.strides == self._grad_strides and not self._written.touches(address, grad.nbytes)
        return address if usable else None

    def _converted(self, grad: Any) -> Array:
        if np.ma.is_masked(grad):
            raise ValueError(f"the gradient of weight {self.key!r} has masked elements; call filled() first")
        array = np.asarray(grad)
        if array.shape != self.shape:
            raise ValueError(f"weight {self.key!r} has shape {self.shape}, but its gradient has {array.shape}")
        if not np.can_cast(array.dtype, self.grad_dtype, "same_kind"):
            raise TypeError(f"weight {self.key!r} is {self.dense.dtype}, but its gradient is {array.dtype}")
        return array


def _check_weight(key: Any, weight: Any) -> None:
    if not isinstance(weight, np.ndarray) or isinstance(weight, np.ma.MaskedArray):
        raise TypeError(f"weight {key!r} is a {type(weight).__name__}; only a NumPy array can be updated in place")
    if weight.dtype.name not in _DTYPES:
        raise TypeError(f"weight {key!r} is {weight.dtype}; it must be one of {', '.join(_DTYPES)}")
    if weight.dtype.name == "float16" and not cpu.supports_float16():
        raise TypeError(f"weight {key!r} is float16, which this processor cannot convert")
    if not weight.flags.writeable:
        raise ValueError(f"weight {key!r} is read-only; pass a copy")


def bind(program: Step, slots: Sequence[Slot], numbers: Mapping[str, Array]) -> list[cpu.Batch]:
    """One kernel call for each dtype. Each reads `numbers` in place, as they are when it runs."""
    written = Footprint({slot.key: slot.view for slot in slots})
    by_dtype = defaultdict(list)
    for ordinal, slot in enumerate(slots):
        by_dtype[slot.dense.real.dtype].append((ordinal, slot))

    batches = []
    for dtype, members in by_dtype.items():
        ordinals, group = zip(*members, strict=True)
        shared = {Operand(name, "float64", Scope.SCALAR): number for name, number in numbers.items()}
        columns = [{**shared, **slot.operands()} for slot in group]
        grad = Operand("grad", np.finfo(group[0].grad_dtype).dtype.name, Scope.ELEMENT)
        graph = trace(program, (grad, Operand("ordinal", "float64", Scope.NUMBER), *columns[0]))
        sizes = [slot.dense.nbytes // dtype.itemsize for slot in group]
        threads = min(_THREADS, max(1, sum(sizes) * dtype.itemsize // _BYTES_PER_THREAD))
        batch = cpu.Batch(graph, sizes, cpu.python_team, threads.__int__)
        batch.table["ordinal"] = list(ordinals)
        for operand in columns[0]:
            batch.table[operand.name] = [column[operand].ctypes.data for column in columns]
        grad_cells, present_cells = (batch.table.cells[graph.operands.index(o), :, None] for o in (grad, PRESENT))
        for slot, grad_cell, present_cell in zip(group, grad_cells, present_cells, strict=True):
            slot.join(grad_cell, present_cell, written)
        batches.append(batch)
    return batches
