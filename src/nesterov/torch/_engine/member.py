"""One parameter as a step finds it: which tensors it has, where they lie, and whether a kernel may reach them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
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
from .views import dtype_name, is_plain_memory, is_sharded, local, real, span

_HOST = torch.device("cpu")


class Described(NamedTuple):
    """A sparse gradient."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    sparse_dims: int


class SparseForm(NamedTuple):
    """A sparse gradient is none of a member's operands, and nor is a moment that holds only some rows."""

    described: Described
    compact: str | None  # the name of that moment
    has_begun: bool  # whether it existed

    def fits(self, grad: Any, held: Mapping[str, Any]) -> bool:
        if _described(grad) != self.described:
            return False
        if self.compact is None:
            return True
        return not self.has_begun if held.get(self.compact) is None else store_of(held[self.compact]) is not None


def _described(grad: Any) -> Any:
    return (grad.shape, grad.dtype, grad.device, grad.sparse_dim()) if grad is not None and grad.is_sparse else None


@dataclass(frozen=True, eq=False)
class Form:
    """All that parameters of one shape and layout have in common."""

    recipe: Recipe
    operands: tuple[Operand, ...]  # the weight, its arrays, its counters, and the gradient if there is one
    arrays: tuple[str, ...]
    counters: tuple[str, ...]
    coded: tuple[str, ...]  # the arrays that are 8-bit codes
    has_grad: bool
    order: tuple[int, ...]
    length: int
    spans: tuple[int, ...]  # the bytes of each operand, or 0 if it has no plain memory
    is_plain_memory: bool
    obstacle: str | None  # why it must take the plain path
    is_like: Callable[..., bool]  # takes a tensor for each operand
    sparse: SparseForm | None = None

    def tensors(self, param: Tensor, grad: Tensor | None, held: Mapping[str, Any]) -> list[Any]:
        tensors = [param, *map(held.get, self.arrays), *map(held.get, self.counters)]
        return [*map(local, [*tensors, grad] if self.has_grad else tensors)]

    def member(self, param: Tensor, grad: Tensor | None, held: Mapping[str, Any]) -> "Member | None":
        """None if these tensors do not have this form."""
        fits = self.sparse.fits(grad, held) if self.sparse else self.has_grad == (grad is not None)
        return self.located(param, grad, held) if fits and self.is_like(*self.tensors(param, grad, held)) else None

    def located(self, param: Tensor, grad: Tensor | None, held: Mapping[str, Any]) -> "Member":
        counters = [held[name] for name in self.counters]
        tensors = [param, *map(held.__getitem__, self.arrays), *counters]
        addresses = [*map(address_if_any, map(local, tensors) if is_sharded(param) else tensors)]
        return Member(self, addresses, [_torch_compat.version_reader()(held[name]) for name in self.coded], counters)


class Member(NamedTuple):
    """It holds no tensor of any size, so it may be kept for as long as it `is_current`."""

    form: Form
    addresses: list[int]  # of all but the gradient
    versions: list[int]  # of its 8-bit codes
    counters: list[Tensor]

    def is_current(self, param: Tensor, grad: Tensor | None, held: Mapping[str, Any]) -> bool:
        now = self.form.member(param, grad, held) if self.form.is_plain_memory else None
        was_freed = now and self.form.has_grad and self.form.length and not local(grad).data_ptr()
        return now is not None and not was_freed and (now.addresses, now.versions) == (self.addresses, self.versions)


def address_if_any(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return 0


def form_of(
    param: Tensor, grad: Tensor | None, held: Mapping[str, Any], recipe: Recipe, wanted: Mapping[str, Operand]
) -> Form:
    """A moment that is not `wanted` is kept compactly."""
    if grad is not None and grad.is_sparse:
        dense = form_of(param, None, held, recipe, wanted)
        compact = next((name for name in recipe.buffers.moments if name not in wanted), None)
        sparse = SparseForm(Described(*_described(grad)), compact, compact in held)
        return replace(dense, obstacle=dense.obstacle or _sparse_obstacle(param, grad), sparse=sparse)

    names = [name for name in wanted if isinstance(held.get(name), Tensor)]
    arrays = tuple(name for name in names if wanted[name].scope != Scope.SCALAR)
    counters = tuple(name for name in names if wanted[name].scope == Scope.SCALAR)
    named = {"weight": param, **{name: held[name] for name in (*arrays, *counters)}}
    tensors = {
        Operand(name, dtype_name(tensor.dtype), wanted[name].scope if name in wanted else Scope.ELEMENT): local(tensor)
        for name, tensor in (named if grad is None else named | {"grad": grad}).items()
    }
    plain, order = {o: is_plain_memory(tensor) for o, tensor in tensors.items()}, blocks.order_of(param, held)
    return Form(
        recipe,
        tuple(tensors),
        arrays,
        counters,
        coded=tuple(name for name in arrays if scale_name(name) in arrays),
        has_grad=grad is not None,
        order=order,
        length=real(local(param)).numel(),
        spans=tuple(span(tensor) if plain[operand] else 0 for operand, tensor in tensors.items()),
        is_plain_memory=all(plain.values()),
        obstacle=_obstacle(recipe, tensors, plain, order),
        is_like=guard_of([*tensors.values()], all(plain.values())),
    )


def guard_of(tensors: list[Tensor], are_plain_memory: bool) -> Callable[..., bool]:
    return (_torch_compat.guard if are_plain_memory else _torch_compat.described_guard)(tensors)


def _obstacle(
    recipe: Recipe, tensors: dict[Operand, Tensor], plain: dict[Operand, bool], order: tuple[int, ...]
) -> str | None:
    device = next(iter(tensors.values())).device
    if recipe.differentiable:
        return "differentiable=True"
    if (backend := backends.backend_for(device)) is None:
        return backends.why_none(device)
    for operand, tensor in tensors.items():
        name, dtype, scope = operand
        if not plain[operand]:
            return f"{name} is sparse, lazy or a tensor subclass"
        if dtype not in ITEM_SIZES or (dtype == "float16" and not backend.takes_float16()):
            return f"no kernel for {tensor.dtype} here"
        if tensor.device != device:
            return f"{name} is on another device than the weight"
        if not (real(tensor).permute(order) if scope == Scope.ELEMENT else tensor).is_contiguous():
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
