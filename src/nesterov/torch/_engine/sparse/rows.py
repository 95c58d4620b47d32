"""The distinct rows that a sparse gradient names, each with the sum of its values."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from nesterov._torch_compat import sparse_parts
from nesterov.kernels.nodes import BLOCK

from ..views import real


class Rows(NamedTuple):
    """A row is what the sparse dimensions leave, in real numbers."""

    ids: Tensor  # ascending
    values: Tensor  # one row for each

    def in_blocks(self) -> tuple[Tensor, Tensor, Tensor]:
        """The blocks of 8-bit state that the rows lie in, with the gradient and the mask of the rows over those."""
        width = self.values.shape[1]
        starts = self.ids * width
        firsts, lasts = starts // BLOCK, (starts + width - 1) // BLOCK
        added = lasts - torch.maximum(firsts - 1, torch.cat([lasts.new_full((1,), -1), lasts])[:-1])
        skipped = lasts - (added.cumsum(0) - 1)  # the untouched blocks before each row
        blocks = skipped.repeat_interleave(added)
        blocks += torch.arange(len(blocks), device=blocks.device)
        grad, touched = (self.values.new_zeros(len(blocks) * BLOCK, dtype=t) for t in (self.values.dtype, torch.uint8))
        if len(blocks):
            grad.unfold(0, width, 1)[starts - skipped * BLOCK] = self.values
            touched.unfold(0, width, 1)[starts - skipped * BLOCK] = 1
        return blocks, grad, touched


class Listed(NamedTuple):
    """A gradient on the host as it came, with its entries in order of their rows."""

    values: Tensor
    order: NDArray[np.int64]
    firsts: NDArray[np.int64]  # where in `order` each distinct row begins
    ids: NDArray[np.int64]

    def summed(self) -> Rows:
        return Rows(torch.from_numpy(self.ids), _sums(self.values, self.order, self.firsts))

    def addresses(self) -> tuple[NDArray[np.int64], Any]:
        """Where each row's gradient lies, and what must live as long. Only a repeated row is copied."""
        row_bytes = self.values.shape[1] * self.values.element_size()
        addresses = self.order[self.firsts] * row_bytes + self.values.data_ptr()
        if len(self.ids) == len(self.order):
            return addresses, self.values
        counts = np.diff(self.firsts, append=len(self.order))
        is_repeated = counts > 1
        repeats = counts[is_repeated]
        sums = _sums(self.values, self.order[np.repeat(is_repeated, counts)], np.cumsum(repeats) - repeats)
        addresses[is_repeated] = np.arange(len(repeats)) * row_bytes + sums.data_ptr()
        return addresses, (self.values, sums)


def _sums(values: Tensor, order: NDArray[np.int64], firsts: NDArray[np.int64]) -> Tensor:
    if not values.numel():
        return values.new_zeros(len(firsts), values.shape[1])
    return embedding_bag(torch.from_numpy(order), values, torch.from_numpy(firsts), mode="sum")


def _flat(grad: Tensor, dtype: torch.dtype, position: int) -> tuple[Tensor, Tensor]:
    indices, values = sparse_parts(grad)
    for along, size in zip(indices, grad.shape, strict=False):
        low, high = map(int, torch.aminmax(along)) if len(along) else (0, -1)
        if low < 0 or high >= size:
            wrong = low if low < 0 else high
            raise IndexError(f"cannot step parameter {position}: its gradient names row {wrong}, of {size} rows")
    ids = indices[0] if len(indices) else indices.new_zeros(indices.shape[1])
    for along, size in zip(indices[1:], grad.shape[1:], strict=False):
        ids = ids * size + along
    values = real(values.detach())
    return ids, values.to(dtype).reshape(len(values), math.prod(values.shape[1:])).contiguous()


def listed(grad: Tensor, dtype: torch.dtype, position: int) -> Listed:
    """NumPy sorts plain integers several times as fast as torch finds their order, so each carries its place."""
    ids, values = _flat(grad, dtype, position)
    bits = len(ids).bit_length()
    keys = np.sort((ids.numpy() << bits) | np.arange(len(ids)))
    ascending, is_first = keys >> bits, np.ones(len(keys), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_first[1:])
    firsts = np.flatnonzero(is_first)
    return Listed(values, keys & ((1 << bits) - 1), firsts, ascending[firsts])


def rows_of(grad: Tensor, dtype: torch.dtype, position: int) -> Rows:
    if grad.is_cpu:
        return listed(grad, dtype, position).summed()
    ids, values = _flat(grad, dtype, position)
    shape = math.prod(grad.shape[: grad.sparse_dim()]), values.shape[1]
    summed = torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False).coalesce()
    return Rows(summed.indices()[0], summed.values())
