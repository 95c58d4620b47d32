"""Creates and converts the state of one parameter. New state is built aside, and installed all at once."""

import zlib
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.storage import scale_name
from nesterov.kernels.whole import natively

from . import blocks
from .conversion import converted, exact_weight, filled, finite
from .recipe import Recipe
from .sharding import block_shards, new_scales
from .views import dtype_name, is_sharded, is_shared, local, memory_order, real

State: TypeAlias = MutableMapping[Any, Any]
Held: TypeAlias = dict[str, Any]
"""The state of one parameter."""

AVERAGE = ("ema", "ema_weight")


def upgraded(held: Mapping[str, Any]) -> Held:
    """State of any format in today's. Format 1 can also arrive in a pickle, or through ZeroRedundancyOptimizer."""
    new = {name: value for name, value in held.items() if value is not None}
    if isinstance(order := new.get("block_order"), tuple | list):
        new["block_order"] = blocks.order_number(tuple(order))
    if isinstance(sharding := new.get("block_shards"), str):
        new["block_shards"] = zlib.crc32(sharding.encode())
    if "ema" in new:
        new.setdefault("ema_weight", 1.0)  # an average with no weight began as a whole one, and goes on as it was
    return new


def has_stepped(held: Mapping[str, Any]) -> bool:
    """A parameter that has never had a gradient may still have an average."""
    return not held.keys() <= {*AVERAGE, "correction"}


def conformed(
    param: Tensor, held: Held, recipe: Recipe, wanted: Mapping[str, Operand], counters_on: torch.device | None
) -> Held:
    """`held` with all that is `wanted`, in the right dtypes. It shares the tensors that were right already.

    Without `counters_on`, everything stays on the device where it is.
    """
    if torch.is_inference_mode_enabled():  # a later step could not write to what that mode creates
        with torch.inference_mode(False):
            return conformed(param, held, recipe, wanted, counters_on)
    buffers, moments = recipe.buffers, recipe.buffers.moments
    new = {name: value for name, value in held.items() if name in wanted or name not in (*AVERAGE, "correction")}
    has_begun = any(name in held for name in moments)
    if moments and not has_begun and not buffers.always_counts and wanted.keys() >= moments.keys():
        new.pop("step", None)  # torch's SGD starts afresh without its buffer
    if "ema" not in held:
        new.pop("ema_weight", None)

    for name, operand in wanted.items():
        value = new.get(name)
        device = param.device if counters_on or not isinstance(value, Tensor) else value.device
        if operand.scope == Scope.SCALAR:
            value = _first_count(name, recipe, has_begun and float(held.get("step", 1)) > 0) if value is None else value
            new[name] = _counter(value, operand.dtype, counters_on)
        elif name in moments:
            new.pop(scale_name(name), None)
            new |= _moment(param, held, name, moments[name].start, operand.dtype, device)
        elif operand.scope == Scope.ELEMENT and not _has_format(value, operand.dtype, device):
            dtype = getattr(torch, operand.dtype)
            if value is None:
                new[name] = exact_weight(param, held, dtype) if name in AVERAGE else filled(param, dtype, device)
            else:
                new[name] = value.to(device, dtype.to_complex() if value.is_complex() else dtype, copy=True)
    _describe_blocks(param, new, held, [name for name in moments if name in wanted])
    return new


def first_state(param: Tensor, recipe: Recipe, wanted: Mapping[str, Operand], counters_on: torch.device) -> Held:
    """`conformed` for a parameter that has no state, quickly where that is all zeros like the weight."""
    moments, dtype = recipe.buffers.moments, dtype_name(param.dtype)
    held = {}
    for name, operand in wanted.items():
        if operand.scope == Scope.SCALAR:
            held[name] = _counter(_first_count(name, recipe, is_late=False), operand.dtype, counters_on)
        elif name in moments and operand.dtype == dtype and not moments[name].start:
            held[name] = torch.zeros_like(param)
        else:
            break
    is_done = len(held) == len(wanted) and not torch.is_inference_mode_enabled()
    return held if is_done else conformed(param, {}, recipe, wanted, counters_on)


def _first_count(name: str, recipe: Recipe, is_late: bool) -> float:
    if (scalar := recipe.buffers.scalars.get(name)) is None:
        return float(is_late and name == "step")  # torch's SGD keeps no count, but its first step is over
    return scalar.late_start if is_late and scalar.late_start is not None else scalar.start


def _counter(value: Any, dtype: str, device: torch.device | None) -> Tensor:
    """A tensor that can hold the count stays, since others may share it."""
    if isinstance(value, Tensor) and not is_sharded(value) and not value.is_inference():
        found = dtype_name(value.dtype)
        is_usable = found in ("float64", "float32", "int64", "int32") and is_shared(value)
        if is_usable or (found in ("float64", dtype) and device in (None, value.device)):
            return value
    kind = torch.float64 if torch.get_default_dtype() == torch.float64 else getattr(torch, dtype)
    if isinstance(value, Tensor):
        return local(value).detach().reshape(()).to(device or value.device, kind, copy=True)  # type: ignore[no-any-return]
    return torch.full((), value, dtype=kind, device=device or "cpu")


def _has_format(value: Any, dtype: str, device: torch.device) -> bool:
    if not isinstance(value, Tensor) or value.is_sparse or value.is_inference():
        return False
    return dtype_name(value.dtype) == dtype and value.device == device


def _moment(param: Tensor, held: Held, name: str, start: Any, dtype: str, device: torch.device) -> Held:
    scale, kind, value = scale_name(name), getattr(torch, dtype), held.get(name)
    if value is None:
        if start == "weight":
            return {name: finite(exact_weight(param, held, kind))}
        if kind.is_floating_point:
            return {name: filled(param, kind, device, start)}
        if not start:
            return {name: filled(param, kind, device), scale: new_scales(param, device)}
        return converted(param, {name: filled(param, torch.float32, device, start)}, name, kind, device)
    keeps_blocks = kind.is_floating_point or blocks.order_of(param, held) == memory_order(real(local(param)))
    if dtype_name(value.dtype) != dtype or value.is_sparse or not keeps_blocks:
        return converted(param, held, name, kind, device)
    parts = [name] if kind.is_floating_point else [name, scale]
    is_in_place = all(_has_format(held[part], dtype_name(held[part].dtype), device) for part in parts)
    return {part: held[part] if is_in_place else held[part].to(device, copy=True) for part in parts}


def _describe_blocks(param: Tensor, new: Held, held: Held, moments: list[str]) -> None:
    order = (
        blocks.order_number(memory_order(real(local(param)))) if any(scale_name(m) in new for m in moments) else None
    )
    if not moments or (order is not None and held.get("block_order") == order):
        return
    # A moment that is switched off keeps its values, which must outlive the blocks that they were cut in.
    for name in [name for name in held if scale_name(name) in held and name not in moments and "block_order" in held]:
        new |= converted(param, held, name, torch.float32, held[name].device)
        del new[scale_name(name)]
    for key in blocks.BLOCK_KEYS:
        new.pop(key, None)
    if order is not None:
        new.update(block_order=order, block_shards=block_shards(param))


def install(state: State, param: Tensor, new: Held) -> None:
    """The dict stays the same object, since user code may hold it."""
    if (held := state.get(param)) is not None:
        natively([held.clear, partial(held.update, new)])
    elif new:
        state[param] = new


@torch.no_grad()
def follow_layout(param: Tensor, tensor: Tensor) -> None:
    """Lay state out like its weight again, as after `model.to(memory_format=...)`, to stay on the kernel."""
    weight = real(param)
    order = memory_order(weight)
    # A view or shared memory belongs to someone else too, and must be updated where it is.
    is_own = tensor.untyped_storage().nbytes() == tensor.nbytes and not is_shared(tensor) and not tensor.requires_grad
    if is_own and weight.permute(order).is_contiguous() and not real(tensor).permute(order).is_contiguous():
        with torch.inference_mode(False):
            like = param if tensor.shape == param.shape else weight
            tensor.data = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
