"""The function that Muon's rule applies. The engine hands it stacks of matrices of one shape."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nesterov.rules.muon import SHAPE_FACTORS

from .._engine.views import is_sharded, memory_order
from . import row_norms
from .newton_schulz import NewtonSchulz, Orthogonalizer, working_dtype
from .routes import Route, matrix_shape
from .sharding import change_whole_matrices

# A processor gains little from a larger batch. An accelerator takes more to fill.
_CPU_BATCH_ELEMENTS, _ACCELERATOR_BATCH_ELEMENTS = 2**21, 2**25


class Orthogonalization(NamedTuple):
    """What a group asks for."""

    route: Route
    adjust_lr_fn: str | None
    iteration: NewtonSchulz
    normalizes_rows: bool
    orthogonalizer: Orthogonalizer

    def __call__(self, direction: Tensor) -> Tensor:
        kind = self.for_parameter(direction)
        stack = direction.permute(kind.order)[None].to(kind.dtype(1), memory_format=torch.contiguous_format, copy=True)
        kind(stack, direction, [{}], None)
        return kind.gain * stack[0].movedim(tuple(range(direction.dim())), kind.order).to(direction.dtype)

    def for_parameter(self, param: Any) -> "Kind":
        if param.is_complex():
            raise RuntimeError("Muon does not support complex parameters")
        route, row_major = self.route, tuple(range(param.dim()))
        rows, columns = matrix = matrix_shape(route, param.shape)
        # The kernels need the weight's own order. Orthogonalisation commutes with transposing and with reordering
        # columns, as channels_last does, so those orders can stay.
        order = row_major if is_sharded(param) else memory_order(param)
        if route != "flatten" and order == (*row_major[:-2], row_major[-1], row_major[-2]):
            matrix = columns, rows
        elif route != "flatten" or order[0] != 0:
            order = row_major
        processes = param.device_mesh.size() if is_sharded(param) else 1
        gain = SHAPE_FACTORS[self.adjust_lr_fn](rows, columns)
        rows_of = route if self.normalizes_rows else None
        return Kind(
            param.shape, order, matrix, param.device, processes, gain, self.iteration, rows_of, self.orthogonalizer
        )


class Kind(NamedTuple):
    """What the parameters of a batch have in common: the engine's `Transform`."""

    shape: torch.Size
    order: tuple[int, ...]
    matrix: tuple[int, int]  # rows and columns, in that order of dimensions
    device: torch.device
    processes: int
    gain: float
    iteration: NewtonSchulz
    rows_of: Route | None  # the route that says what a row is, if rows are normalised
    orthogonalizer: Orthogonalizer

    @property
    def capacity(self) -> int:
        return self.processes * _capacity(self.device, self.shape.numel())

    def dtype(self, count: int) -> torch.dtype:
        return working_dtype(self.device, count * self.shape.numel() // max(1, math.prod(self.matrix)), self.matrix)

    def check(self, like: Tensor, states: list[Any]) -> None:
        if self.rows_of:
            row_norms.check(self.rows_of, like, states)

    def __call__(self, stack: Tensor, like: Tensor, states: list[Any], grad_factor: Any) -> None:
        if is_sharded(like):
            change_whole_matrices(self._orthogonalize, stack, like, self.matrix)
        else:
            self._orthogonalize(stack)
        if self.rows_of:
            steps = stack.movedim(tuple(range(1, stack.dim())), tuple(dim + 1 for dim in self.order))
            row_norms.normalize(steps, self.rows_of, like, states, grad_factor)

    def _orthogonalize(self, stack: Tensor) -> None:
        if stack.numel():  # one parameter may stack more matrices than a batch should have
            for part in stack.view(-1, *self.matrix).split(_capacity(self.device, math.prod(self.matrix))):
                self.orthogonalizer(part, self.iteration)


def _capacity(device: torch.device, elements: int) -> int:
    budget = _CPU_BATCH_ELEMENTS if device.type == "cpu" else _ACCELERATOR_BATCH_ELEMENTS
    return max(1, budget // max(1, elements))
