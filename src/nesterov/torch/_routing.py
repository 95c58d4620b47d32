"""Decides which parameters a kernel may reach through raw addresses."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nesterov.kernels.graph import ITEM_SIZES, Scope

from . import _backends
from ._recipe import dtype_name
from ._row import Row
from ._views import is_backed, is_sharded, local, placements, real

OVERLAP = "memory shared with another tensor of the optimizer"
_ORDINARY = (Tensor, torch.nn.Parameter)


def obstacles(rows: Sequence[Row]) -> list[str | None]:
    """For each row, why it must take the plain path, or None."""
    shared = _sharing_memory(rows)
    return [obstacle(row) or (OVERLAP if row in shared else None) for row in rows]


def obstacle(row: Row) -> str | None:
    """The same for a row on its own."""
    backend = _backends.backend_for(row.param.device)
    if row.recipe.differentiable:
        return "differentiable=True"
    if backend is None:
        return f"no kernel for device {row.param.device.type}"
    tensors = row.tensors()
    if row.grad is not None:
        tensors["grad"] = row.grad
        if is_sharded(row.grad) and placements(row.grad) != placements(row.param):
            return "grad is placed differently from the weight"
    for name, tensor in tensors.items():
        tensor = local(tensor)
        if not _is_plain_memory(tensor):
            return f"{name} is sparse, lazy or a tensor subclass"
        dtype = dtype_name(tensor.dtype.to_real())
        if dtype not in ITEM_SIZES or (dtype == "float16" and not backend.takes_float16):
            return f"no kernel for {tensor.dtype} here"
    order = row.order()
    for name, tensor in tensors.items():
        view = real(local(tensor))
        if not (view.permute(order) if row.scope(name) == Scope.ELEMENT else view).is_contiguous():
            return "weight has gaps" if name == "weight" else f"{name} is laid out differently from the weight"
    return None


def _is_plain_memory(tensor: Tensor) -> bool:
    return (
        (type(tensor) in _ORDINARY or not torch.overrides.has_torch_function_unary(tensor))
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor._is_zerotensor() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
    )


def _extents(row: Row) -> Iterator[tuple[int, int, bool]]:
    """The first byte and the end of each tensor, and whether a step writes it."""
    tensors = row.tensors() if row.grad is None else {**row.tensors(), "grad": row.grad}
    for name, tensor in tensors.items():
        tensor = local(tensor)
        if _is_plain_memory(tensor) and tensor.numel():
            reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            span = reach * tensor.element_size()
            if not is_backed(tensor, span):
                raise RuntimeError(f"cannot step parameter {row.position}: the storage of its {name} was freed")
            yield tensor.data_ptr(), tensor.data_ptr() + span, name != "grad"


def _sharing_memory(rows: Sequence[Row]) -> set[Row]:
    """Rows that threads could race on. Run one after another, they give torch's result."""
    extents = sorted((*extent, number) for number, row in enumerate(rows) for extent in _extents(row))
    clusters: list[list[tuple[bool, int]]] = []
    cluster_end = 0
    for start, end, written, number in extents:
        if start >= cluster_end:
            clusters.append([])
        clusters[-1].append((written, number))
        cluster_end = max(cluster_end, end)
    contested = [cluster for cluster in clusters if len(cluster) > 1 and any(written for written, _ in cluster)]
    return {rows[number] for cluster in contested for _, number in cluster}
