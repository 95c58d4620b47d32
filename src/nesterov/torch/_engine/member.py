"""One parameter as a step finds it: which tensors it has, where they lie, and whether a kernel may reach them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nesterov import _torch_compat
from nesterov.kernels.nodes import ITEM_SIZES, Operand, Scope
from nesterov.kernels.storage import scale_name
from nesterov.kernels.table import CHUNK

from . import backends, blocks
from .recipe import Recipe
from .sparse.compact import store_of
from .views import dtype_name, is_plain_memory, local, real, span


class Member(NamedTuple):
    """It holds no tensor, so it may be kept for as long as `matches` finds nothing changed."""

    recipe: Recipe
    operands: tuple[Operand, ...]  # the weight, its state, and the gradient if there is one
    state_names: tuple[str, ...]
    order: tuple[int, ...]
    length: int
    obstacle: str | None  # why it must take the plain path
    is_plain_memory: bool
    spans: tuple[int, ...]  # the bytes of each tensor, or 0 if it has no plain memory
    addresses: list[int]  # of all but the gradient
    versions: list[int]  # of its 8-bit codes
    is_like: Callable[..., bool]
    sparse_form: Any = None  # of a sparse gradient, which is then none of the operands
    compact: str | None = None  # the moment that holds only some rows, which is none of them either
    has_begun: bool = False  # whether that moment existed

    @property
    def has_grad(self) -> bool:
        return self.operands[-1].name == "grad"

    def coded(self) -> list[str]:
        return [name for name in self.state_names if scale_name(name) in self.state_names]

    def has_its_compact(self, held: Mapping[str, Any]) -> bool:
        if self.compact is None:
            return True
        return not self.has_begun if held.get(self.compact) is None else store_of(held[self.compact]) is not None

    def matches(self, param: Tensor, grad: Tensor | None, held: Mapping[str, Any]) -> bool:
        if self.sparse_form is not None:
            if sparse_form(grad) != self.sparse_form or not self.has_its_compact(held):
                return False
            grad = None
        tensors = [*map(local, [param, *map(held.get, self.state_names)])]
        if self.has_grad != (grad is not None) or not self.is_like(*tensors, *[local(grad)] * self.has_grad):
            return False
        if not self.is_plain_memory or [*map(Tensor.data_ptr, tensors)] != self.addresses:
            return False
        if grad is not None and self.length and not local(grad).data_ptr():  # its storage was freed
            return False
        return not self.versions or [_torch_compat.version_reader()(held[n]) for n in self.coded()] == self.versions


def sparse_form(grad: Any) -> Any:
    return (grad.shape, grad.dtype, grad.device, grad.sparse_dim()) if grad is not None and grad.is_sparse else None


def member_of(
    param: Tensor, grad: Tensor | None, held: Mapping[str, Any], recipe: Recipe, wanted: Mapping[str, Operand]
) -> Member:
    """A moment that is not `wanted` is kept compactly."""
    if grad is not None and grad.is_sparse:
        dense = member_of(param, None, held, recipe, wanted)
        compact = next((name for name in recipe.buffers.moments if name not in wanted), None)
        obstacle = dense.obstacle or _sparse_obstacle(param, grad)
        return dense._replace(
            obstacle=obstacle, sparse_form=sparse_form(grad), compact=compact, has_begun=compact in held
        )
    names = tuple(name for name in wanted if isinstance(held.get(name), Tensor))
    tensors = {"weight": local(param), **{name: local(held[name]) for name in names}}
    kept = [*tensors.values()]
    if grad is not None:
        tensors["grad"] = local(grad)
    operands = tuple(
        Operand(name, dtype_name(tensor.dtype), wanted[name].scope if name in wanted else Scope.ELEMENT)
        for name, tensor in tensors.items()
    )
    plain = [*map(is_plain_memory, tensors.values())]
    order = blocks.order_of(param, held)
    obstacle = _obstacle(recipe, dict(zip(operands, tensors.values(), strict=True)), plain, order)
    codes = [held[name] for name in names if scale_name(name) in names]
    return Member(
        recipe, operands, names, order, real(kept[0]).numel(), obstacle, all(plain),
        spans=tuple(span(tensor) if is_plain else 0 for tensor, is_plain in zip(tensors.values(), plain, strict=True)),
        addresses=[tensor.data_ptr() if is_plain else 0 for tensor, is_plain in zip(kept, plain, strict=False)],
        versions=[*map(_torch_compat.version_reader(), codes)],
        is_like=(_torch_compat.guard if all(plain) else _torch_compat.described_guard)([*tensors.values()]),
    )  # fmt: skip


def _obstacle(recipe: Recipe, tensors: dict[Operand, Tensor], plain: list[bool], order: tuple[int, ...]) -> str | None:
    device = next(iter(tensors.values())).device
    if recipe.differentiable:
        return "differentiable=True"
    if (backend := backends.backend_for(device)) is None:
        return backends.why_none(device)
    if not all(plain):
        return f"{[*tensors][plain.index(False)].name} is sparse, lazy or a tensor subclass"
    is_row_major = order == tuple(range(len(order)))
    for (name, dtype, scope), tensor in tensors.items():
        if dtype not in ITEM_SIZES or (dtype == "float16" and not backend.takes_float16()):
            return f"no kernel for {tensor.dtype} here"
        if tensor.device != device:
            return f"{name} is on another device than the weight"
        if not (tensor if is_row_major or scope != Scope.ELEMENT else real(tensor).permute(order)).is_contiguous():
            return "weight has gaps" if name == "weight" else f"{name} is laid out differently from the weight"
    return None


def _sparse_obstacle(param: Tensor, grad: Tensor) -> str | None:
    backend = backends.backend_for(param.device)
    if backend is None or backend.name != "cpu":
        return "the kernel for sparse gradients is the CPU's"
    if not param.is_contiguous() or not 0 < 2 * math.prod(grad.shape[grad.sparse_dim() :]) <= CHUNK:
        return "the rows of a sparse gradient are strided, empty or very long"
    return None


def counter_device(param: Tensor, recipe: Recipe, is_gated: bool) -> torch.device:
    """A kernel advances counters where it runs. The plain path is quickest with them on the host.

    But whether a gated step happens is known only on the GPU, so there they stay on it.
    """
    stays = recipe.capturable or backends.backend_for(param.device) or (is_gated and param.is_cuda)
    return param.device if stays else _HOST


_HOST = torch.device("cpu")
