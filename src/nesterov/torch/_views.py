"""A tensor as the kernels see it: this process's real numbers, in the order in which they lie in memory."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")  # importing DTensor for isinstance takes half a second


def local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def placements(tensor: Tensor) -> Any:
    return getattr(tensor, "placements", None)


def is_backed(tensor: Tensor, span: int) -> bool:
    """Whether its storage, which user code can shrink, still has `span` bytes from its first element on."""
    return bool(tensor.storage_offset() * tensor.element_size() + span <= tensor.untyped_storage().nbytes())


def real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs, as torch's optimizers treat them."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The permutation that makes a dense tensor contiguous."""
    dims = range(tensor.dim())
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim]))


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    # With no dimensions, a weight would not outrank the float64 scalars in torch's type promotion.
    return real(local(tensor)).permute(order) if order else local(tensor).view(1)
