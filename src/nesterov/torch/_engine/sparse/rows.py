"""The distinct rows that a sparse gradient names, each with the sum of its values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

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


def entries_of(grad: Tensor, dtype: torch.dtype, position: int) -> tuple[Tensor, Tensor]:
    """The id and the real values of each entry, both contiguous. With one sparse dimension, no id is checked."""
    indices, values = sparse_parts(grad)
    if values.dtype != dtype or values.requires_grad:
        values = real(values.detach()).to(dtype)
    if indices.shape[0] == 1:
        return indices.contiguous(), values.contiguous()
    check_ids(grad, position)
    ids = indices.new_zeros(1, indices.shape[1])
    for along, size in zip(indices, grad.shape, strict=False):
        ids = ids * size + along
    return ids, values.contiguous()


def check_ids(grad: Tensor, position: int) -> None:
    for along, size in zip(sparse_parts(grad)[0], grad.shape, strict=False):
        low, high = map(int, torch.aminmax(along)) if len(along) else (0, -1)
        if low < 0 or high >= size:
            wrong = low if low < 0 else high
            raise IndexError(f"cannot step parameter {position}: its gradient names row {wrong}, of {size} rows")


def rows_of(grad: Tensor, dtype: torch.dtype, position: int) -> Rows:
    check_ids(grad, position)
    ids, values = entries_of(grad, dtype, position)
    shape = math.prod(grad.shape[: grad.sparse_dim()]), math.prod(values.shape[1:])
    summed = torch.sparse_coo_tensor(ids, values.view(len(values), shape[1]), shape, check_invariants=False).coalesce()
    return Rows(summed.indices()[0], summed.values())
