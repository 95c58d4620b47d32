"""A tensor as the kernels see it: this process's real numbers, in the order in which they lie in memory."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nesterov._torch_compat import is_zero_tensor

_ORDINARY = (Tensor, torch.nn.Parameter)


def is_sharded(tensor: Any) -> bool:
    if type(tensor) in _ORDINARY:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes half a second
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs, as torch's optimizers treat them."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The permutation that makes a dense tensor contiguous."""
    dims = range(tensor.dim())
    return tuple(dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim]))


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether its values are what its address and strides say."""
    if type(tensor) not in _ORDINARY and (
        torch.overrides.has_torch_function_unary(tensor)
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_meta or is_zero_tensor(tensor)
    is_wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return tensor.layout == torch.strided and not (is_lazy or is_wrapped or tensor.is_nested)


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach * tensor.element_size()


def is_backed(tensor: Tensor, length: int) -> bool:
    """Whether its storage, which user code can shrink, still has `length` bytes from its first element on."""
    return not length or tensor.storage_offset() * tensor.element_size() + length <= tensor.untyped_storage().nbytes()


def is_shared(tensor: Tensor) -> bool:
    """Whether other processes may be using its memory, as Hogwild's and A3C's workers do."""
    return tensor.is_cpu and type(tensor) in _ORDINARY and not tensor.is_sparse and tensor.is_shared()


def numbers_of(counters: list[Any]) -> list[float]:
    """This waits once for a device, however many of the counters lie there."""
    away = [counter.reshape(()) for counter in counters if isinstance(counter, Tensor) and not counter.is_cpu]
    fetched = iter(torch.stack([counter.to(away[0].device) for counter in away]).tolist() if away else ())
    return [next(fetched) if isinstance(x, Tensor) and not x.is_cpu else float(x) for x in counters]
