"""The bookkeeping of 8-bit state: how its blocks were cut, and whether its codes still go with their scales."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nesterov._torch_compat import version_reader
from nesterov.kernels.storage import scale_name
from nesterov.rules import Moment

from .sharding import block_shards, local_scale_shape
from .views import local, memory_order, real

BLOCK_KEYS = ("block_order", "block_shards")

_HOW_TO_EDIT = (
    "To edit 8-bit state, change the float moments of optimizer.stock_state_dict() and load them back, or put "
    "floats in the state and delete their scales"
)


def order_number(order: tuple[int, ...]) -> int:
    """Dimensions counted from 1, in two decimal digits each, since some of torch's tools take no tuple."""
    return int("".join(f"{dim + 1:02}" for dim in order) or 0)


def order_of(param: Tensor, held: Mapping[str, Any]) -> tuple[int, ...]:
    """The order of dimensions in which elements are numbered, for 8-bit blocks and for random bits."""
    if "block_order" not in held:
        return memory_order(real(local(param)))
    digits = str(held["block_order"])
    digits = digits.zfill(len(digits) + len(digits) % 2)
    return tuple(int(digits[place : place + 2]) - 1 for place in range(0, len(digits), 2))


class _Seal(NamedTuple):
    codes: Tensor
    versions: tuple[int, ...]


_seals = WeakIdKeyDictionary()  # by scales. No step changes a tensor's version, so only user code breaks a seal


def seal(codes: Tensor, scales: Tensor) -> None:
    _seals[scales] = _Seal(codes, _versions(codes, scales))


def _versions(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(0 if tensor.is_inference() else version_reader()(tensor) for tensor in tensors)


def fault(param: Tensor, held: Mapping[str, Any], name: str, signed: bool) -> str | None:
    """Why a moment that has codes or scales cannot be read."""
    codes, scales = held[name], held.get(scale_name(name))
    if codes.dtype.to_real().is_floating_point:
        if scales is None or not local(codes).any():
            return None
        return f"its 8-bit {name} was cast to floats, as torch.cat and torch's load_state_dict do. {_HOW_TO_EDIT}"
    if codes.dtype != (torch.int8 if signed else torch.uint8):
        return f"{name} cannot be stored as {codes.dtype}"
    if held.get("block_shards") != block_shards(param):
        return (
            "its 8-bit state was cut into blocks for another sharding and cannot be resharded. Resume with the "
            "original world size, and save optimizer.stock_state_dict(), or state_dict() after setting each group's "
            "state_dtype to torch.float32"
        )
    count = torch.Size(local_scale_shape(param)).numel()
    if not isinstance(scales, Tensor) or (local(scales).numel(), scales.dtype) != (count, torch.float32):
        return f"its 8-bit {name} lacks its {count} float32 scales. {_HOW_TO_EDIT}"
    is_number = type(held.get("block_order")) is int and held["block_order"] > 0
    if not is_number or sorted(order_of(param, held)) != [*range(real(param).dim())]:
        return f"its 8-bit {name} lacks a valid block_order"
    if _was_edited(codes, scales):
        return f"its 8-bit {name} was edited, but its codes mean nothing without their scales. {_HOW_TO_EDIT}"
    return None


def refuse_edits(param: Tensor, held: Mapping[str, Any], moments: Mapping[str, Moment]) -> None:
    """Once it was saved, an edit could no longer be noticed."""
    for name, moment in moments.items():
        if (
            isinstance(scales := held.get(scale_name(name)), Tensor)
            and name in held
            and _was_edited(held[name], scales)
        ):
            raise RuntimeError(f"cannot save a parameter's state: {fault(param, held, name, moment.signed)}")


def _was_edited(codes: Tensor, scales: Tensor) -> bool:
    """A zero means the same at any scale, so zeroing is honoured wherever it can be seen to be just that."""
    sealed = _seals.get(scales)
    if sealed is None or (now := _versions(sealed.codes, scales))[1] != sealed.versions[1]:
        return False
    if now[0] != sealed.versions[0] or codes.shape != sealed.codes.shape:
        return bool(local(codes).any())
    if codes is sealed.codes:
        return False
    new = local(codes)
    return bool(((new != 0) & (new != local(sealed.codes).to(new.device))).any())
