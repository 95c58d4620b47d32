"""Checks, creates and converts the state of one parameter."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels import storage
from nesterov.kernels.buffers import Buffer
from nesterov.kernels.graph import Scope
from nesterov.kernels.plain import TorchOps
from nesterov.rules import Moment

from ._backends import counter_device
from ._row import Row
from ._sharding import block_shards, new_scales
from ._views import in_order, is_sharded, local, memory_order, real

BLOCK_KEYS = ("block_order", "block_shards")


def prepare(rows: Sequence[Row], state: MutableMapping[Tensor, Any]) -> None:
    """Get rows ready to be stepped, or raise before anything has changed."""
    for row in rows:
        if fault := _gradient_fault(row) or state_fault(row):
            raise RuntimeError(f"cannot step parameter {row.position}: {fault}")
    for row in rows:
        if row.recipe.capturable and row.param.is_cpu and not torch.compiler.is_compiling():
            raise AssertionError("capturable=True needs parameters on an accelerator")  # torch's error type
        row.started &= _has_moments(row)  # before a duplicate of it creates them
    for row in rows:
        complete(row, state)


def _has_moments(row: Row) -> bool:
    return all(row.state.get(moment.name) is not None for moment in row.recipe.buffers.rule.moments)


def complete(row: Row, state: MutableMapping[Tensor, Any]) -> None:
    if row.buffers:
        row.state = state[row.param]
        conform(row)


def _gradient_fault(row: Row) -> str | None:
    param, grad = row.param, row.grad
    if grad is None:
        return None
    if grad.layout != torch.strided and not (grad.is_sparse and row.recipe.takes_sparse):
        return "this optimizer does not support sparse gradients; SGD does"
    if (grad.shape, grad.device, grad.is_complex()) != (param.shape, param.device, param.is_complex()):
        return f"it is {_describe(param)} but its gradient is {_describe(grad)}"
    if is_sharded(grad) != is_sharded(param):
        return "only one of it and its gradient is a DTensor"
    return None


def state_fault(row: Row) -> str | None:
    """Why the state that exists cannot belong to this parameter."""
    param, state = row.param, row.state
    for name, buffer in row.buffers.items():
        value = state.get(name)
        if value is None or buffer.scope == Scope.BLOCK:
            continue
        if buffer.scope == Scope.SCALAR:
            if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)):
                return f"{name} is not a single number"
            continue
        if not isinstance(value, Tensor):
            return f"{name} is a {type(value).__name__}, not a tensor"
        if _real_shape(value) != _real_shape(param) or _real_shape(local(value)) != _real_shape(local(param)):
            return f"it is {_describe(param)} but its {name} is {_describe(value)}"
        if name == "correction":
            if value.dtype != torch.int8:
                return f"correction is {value.dtype}, not torch.int8"
        elif not value.dtype.to_real().is_floating_point and (fault := _codes_fault(row, name)):
            return fault
    return None


def _codes_fault(row: Row, name: str) -> str | None:
    signed = {moment.name: moment.signed for moment in row.recipe.buffers.rule.moments}
    if name not in signed or row.state[name].dtype != (torch.int8 if signed[name] else torch.uint8):
        return f"{name} cannot be stored as {row.state[name].dtype}"
    if row.state.get("block_shards") != block_shards(row.param):
        return (
            f"its 8-bit state was cut into blocks for another sharding ({row.state.get('block_shards')}) and "
            "cannot be resharded. Resume with the original world size, and save optimizer.stock_state_dict(), "
            "or state_dict() after setting each group's state_dtype to torch.float32"
        )
    scales = row.state.get(storage.scale_name(name))
    expected = local(new_scales(row.param))
    if not isinstance(scales, Tensor) or (local(scales).numel(), scales.dtype) != (expected.numel(), expected.dtype):
        return f"its 8-bit {name} lacks its {expected.numel()} float32 scales"
    order = row.state.get("block_order")
    if not isinstance(order, tuple | list) or sorted(order) != list(range(real(row.param).dim())):
        return f"its 8-bit {name} lacks a valid block_order"
    return None


def _real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def _describe(tensor: Tensor) -> str:
    return f"{'a sharded ' * is_sharded(tensor)}{list(tensor.shape)} {tensor.dtype} on {tensor.device}"


def _holds(row: Row, name: str, buffer: Buffer) -> bool:
    value = row.state.get(name)
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    if buffer.scope == Scope.SCALAR:
        is_counter = value.dim() == 0 and value.dtype in (torch.float64, getattr(torch, buffer.dtype))
        return is_counter and not is_sharded(value) and value.device == _counter_device(row)
    return (value.dtype.to_real(), value.device) == (getattr(torch, buffer.dtype), row.param.device)


def conforms(row: Row) -> bool:
    """Whether every buffer exists, with the right dtype and on the right device."""
    return all(_holds(row, name, buffer) for name, buffer in row.buffers.items())


def _counter_device(row: Row) -> torch.device:
    return row.param.device if row.recipe.capturable else counter_device(row.param.device)


@torch.no_grad()
def conform(row: Row) -> None:
    """Create the buffers that are missing, and convert those of another dtype or device."""
    state, moments = row.state, {moment.name: moment for moment in row.recipe.buffers.rule.moments}
    row.started &= _has_moments(row)
    _follow_layout(row)
    for name, buffer in row.buffers.items():
        if _holds(row, name, buffer):
            continue
        if buffer.scope == Scope.SCALAR:
            state[name] = _counter(row, name, buffer)
        elif name in moments:
            _convert_moment(row, moments[name], getattr(torch, buffer.dtype))
        elif state.get(name) is not None:
            state[name] = state[name].to(row.param.device, _stored_dtype(row.param, getattr(torch, buffer.dtype)))
        else:
            state[name] = _zeros(row.param, getattr(torch, buffer.dtype))
            if name == "ema":
                operands = row.operands()
                operands["ema"].copy_(storage.read_weight(TorchOps, operands))
    if not any(buffer.scope == Scope.BLOCK for buffer in row.buffers.values()):
        for key in BLOCK_KEYS:
            state.pop(key, None)
    if "correction" not in row.buffers:
        state.pop("correction", None)


def _counter(row: Row, name: str, buffer: Buffer) -> Tensor:
    value = row.state.get(name)
    if value is None and name == "step":
        value = row.started and bool(row.recipe.buffers.rule.moments)
    elif value is None:
        # The product of a history that was not kept is lost. Past the first steps, it is close to 0.
        value = 0.0 if row.started and float(row.state.get("step", 1)) else 1.0
    precise = torch.get_default_dtype() == torch.float64
    dtype = torch.float64 if precise else getattr(torch, buffer.dtype)
    return torch.full((), float(value), dtype=dtype, device=_counter_device(row))


def _stored_dtype(param: Tensor, dtype: torch.dtype) -> torch.dtype:
    return dtype.to_complex() if param.is_complex() and dtype in (torch.float64, torch.float32) else dtype


def _zeros(param: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = _stored_dtype(param, dtype)
    return torch.zeros_like(param if dtype.is_complex else real(param), dtype=dtype)


def moment_values(param: Tensor, state: Mapping[str, Any], name: str, dtype: torch.dtype) -> Tensor:
    """A moment in whatever format it is stored, as a new float tensor that is laid out like the parameter."""
    values = _zeros(param, dtype)
    order = tuple(state.get("block_order", ())) or tuple(range(real(param).dim()))
    stored = {name: in_order(state[name].to_dense() if state[name].is_sparse else state[name], order)}
    if (scale := storage.scale_name(name)) in state:
        stored[scale] = local(state[scale]).to(stored[name].device)
    in_order(values, order).copy_(storage.read_moment(TorchOps, name, stored, dtype))
    return values


def _follow_layout(row: Row) -> None:
    """Lay the state out like the weight again, as after `model.to(memory_format=...)`, to stay on the kernel."""
    weight = real(local(row.param))
    order = memory_order(weight)
    if row.order() != order:  # 8-bit blocks must be cut anew, which `conform` does once they are decoded
        for name in (moment.name for moment in row.recipe.buffers.rule.moments if moment.name in row.state):
            row.state[name] = moment_values(row.param, row.state, name, torch.float32)
            row.state.pop(storage.scale_name(name), None)
        del row.state["block_order"]
    if is_sharded(row.param) or row.recipe.differentiable or not weight.permute(order).is_contiguous():
        return
    for name, tensor in row.tensors().items():
        # A view belongs to someone's larger buffer, and must be updated there.
        is_own_array = row.scope(name) == Scope.ELEMENT and tensor._base is None and not tensor.is_sparse
        if is_own_array and not real(tensor).permute(order).is_contiguous():
            like = row.param if tensor.shape == row.param.shape else weight
            tensor.data = torch.empty_like(like, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _convert_moment(row: Row, moment: Moment, dtype: torch.dtype) -> None:
    param, state, name, scale = row.param, row.state, moment.name, storage.scale_name(moment.name)
    old = state.get(name)
    if old is not None and old.dtype == dtype and not old.is_sparse:
        state[name] = old.to(param.device)
        return
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    values = None if old is None else moment_values(param, state, name, exact)
    state[name] = _zeros(param, dtype)
    state.pop(scale, None)
    if scale in row.buffers:
        state[scale] = new_scales(param)
        state.setdefault("block_order", memory_order(real(local(param))))
        state["block_shards"] = block_shards(param)
    if values is not None:
        order = row.order()
        stored = storage.write_moment(TorchOps, moment, in_order(values, order), dtype, None)
        in_order(state[name], order).copy_(stored[name])
        if scale in stored:
            local(state[scale]).view(-1)[: len(stored[scale])] = stored[scale]
