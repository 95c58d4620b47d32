"""One weight with its state, and the way by which its gradient reaches a kernel.

What the kernel cannot walk in place goes through a dense copy.
"""

from typing import Any

import numpy as np

from nesterov.kernels.buffers import MIN_QUANTIZED, Buffers
from nesterov.kernels.nodes import BLOCK, Operand, Scope

from ._evaluation import decoded_moment, fill_moment, held_as
from ._memory import Array, Footprint, is_dense, pin

_DTYPES = ("float16", "float32", "float64", "complex64", "complex128")
_COPIED_BYTES = 32768  # a smaller gradient is copied in less time than it takes to ask for its address


class Slot:
    def __init__(self, key: Any, weight: Any, buffers: Buffers) -> None:
        _check_weight(key, weight)
        self.key, self.weight, self._pin = key, weight, pin(weight)
        self.view = weight.view(np.ndarray)  # the user cannot change its shape, strides or dtype
        self.in_place = is_dense(self.view) and weight.dtype.isnative
        self.dense = self.view if self.in_place else np.empty_like(self.view, weight.dtype.name)
        self.shape = self.dense.shape

        self.grad_dtype = np.result_type(self.dense, np.float32)
        if buffers.state_dtype and np.iscomplexobj(weight):
            raise TypeError(f"weight {key!r} is complex, so it cannot have a state_dtype")
        self._operands = buffers.beside(self.dense.real.dtype.name, weight.size >= MIN_QUANTIZED)
        self.state = self._first_state(buffers)
        is_coded = any(operand.scope == Scope.BLOCK for operand in self._operands.values())
        self.block_order = [*map(int, np.argsort(self.dense.strides, stable=True))] if is_coded else None
        self._grad_strides = np.empty_like(self.dense, self.grad_dtype).strides
        self._is_copied = True
        self._grad_cell, self._present_cell = np.zeros(1, np.int64).data, np.zeros(1).data
        self._scratch: tuple[Array, int] | None = None

    def _first_state(self, buffers: Buffers) -> dict[str, Array]:
        state = {}
        for name, operand in self._operands.items():
            if operand.scope == Scope.SCALAR:  # float32 would stop counting at 2^24, a minute's worth of steps
                state[name] = np.array(float(buffers.scalars[name].start) if name in buffers.scalars else 0.0)
            elif operand.scope == Scope.BLOCK:
                state[name] = np.zeros(-(-self.dense.size // BLOCK), operand.dtype)
            else:
                dtype = held_as(operand.dtype) if buffers.state_dtype else self.grad_dtype
                state[name] = np.zeros_like(self.dense, dtype)
        for name, moment in buffers.moments.items():
            if moment.start == "weight":
                state[name][...] = np.where(np.isinf(self.view), 0, self.view)  # as a rule sees it
            elif moment.start and np.iscomplexobj(state[name]):
                state[name][...] = moment.start * (1 + 1j)
            elif moment.start:
                fill_moment(name, moment.start, self._operands, state)
        return state

    def moment(self, name: str) -> Array:
        """Its values as floats."""
        return decoded_moment(name, self._operands, self.state)

    def operands(self) -> dict[Operand, Array]:
        """Complex numbers count as pairs of real ones."""
        weight = {Operand("weight", self.dense.real.dtype.name, Scope.ELEMENT): self.dense}
        return weight | {
            operand._replace(dtype="float64") if operand.scope == Scope.SCALAR else operand: self.state[name]
            for name, operand in self._operands.items()
        }

    def avoid(self, written: Footprint) -> None:
        """A gradient within these bytes is copied, since the step would change it."""
        self._written = written

    def join(self, grad_cell: Any, present_cell: Any) -> None:
        """From now on, `stage` writes to these cells of a kernel's table."""
        self._grad_cell, self._present_cell = grad_cell, present_cell
        self._is_copied = self.dense.nbytes < _COPIED_BYTES

    def is_present(self) -> bool:
        return bool(self._present_cell[0])

    def copied_grad(self) -> Array:
        return self._room()[0]

    def _room(self) -> tuple[Array, int]:
        if self._scratch is None:
            array = np.empty_like(self.dense, self.grad_dtype)
            self._scratch = array, array.ctypes.data
        return self._scratch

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
        elif not self._is_copied:
            address = self._address_in_place(grad)
        if address is None:
            scratch, address = self._scratch or self._room()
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
    if not weight.flags.writeable:
        raise ValueError(f"weight {key!r} is read-only; pass a copy")
