"""Why a gradient or existing state cannot belong to a parameter. Nothing here changes anything."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.nodes import Scope

from . import blocks
from .recipe import WEIGHT_DTYPES, Recipe, Sparse
from .views import dtype_name, is_backed, is_plain_memory, is_sharded, is_shared, local, span


def check(position: int, param: Tensor, grad: Tensor | None, held: Mapping[str, Any], recipe: Recipe) -> None:
    if dtype_name(param.dtype) not in WEIGHT_DTYPES:
        raise TypeError(f"cannot optimize a parameter of dtype {param.dtype}")
    if recipe.capturable and param.is_cpu:
        raise AssertionError("capturable=True needs parameters on an accelerator")  # torch's error type
    fault = _freed({"weight": param, "grad": grad}) or _gradient_fault(param, grad, recipe)
    if fault := fault or state_fault(param, held, recipe) or _sharing_fault(param, held, recipe):
        raise RuntimeError(f"cannot step parameter {position}: {fault}")


def _freed(tensors: Mapping[str, Any]) -> str | None:
    for name, value in tensors.items():
        if isinstance(value, Tensor) and is_plain_memory(t := local(value)) and not is_backed(t, span(t)):
            return f"the storage of its {name} was freed"
    return None


def _gradient_fault(param: Tensor, grad: Tensor | None, recipe: Recipe) -> str | None:
    if grad is None:
        return None
    if grad.layout == torch.strided and not recipe.takes_dense:
        return "this optimizer does not support dense gradients, please consider Adam(lazy=True) instead"
    if grad.layout != torch.strided and (not grad.is_sparse or is_sharded(param)):
        return f"a sparse gradient must have the layout torch.sparse_coo and be unsharded; this has {grad.layout}"
    if grad.is_sparse and recipe.sparse is Sparse.REFUSED:
        remedy = "; pass lazy=True to update only the rows that they name" * recipe.outline.is_elementwise
        return f"this optimizer does not support sparse gradients{remedy}"
    if (grad.shape, grad.device, grad.is_complex()) != (param.shape, param.device, param.is_complex()):
        return f"it is {_describe(param)} but its gradient is {_describe(grad)}"
    if is_sharded(grad) != is_sharded(param):
        return "only one of it and its gradient is a DTensor"
    return None


def state_fault(param: Tensor, held: Mapping[str, Any], recipe: Recipe) -> str | None:
    if not held:
        return None
    wanted, moments = recipe.state_of(param), recipe.buffers.moments
    if fault := _freed(held):
        return fault
    for name, operand in wanted.items():
        value = held.get(name)
        if value is None or operand.scope == Scope.BLOCK:
            continue
        if operand.scope == Scope.SCALAR:
            if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)):
                return f"{name} is not a single number"
        elif not isinstance(value, Tensor):
            return f"{name} is a {type(value).__name__}, not a tensor"
        elif _real_shape(value) != _real_shape(param) or _real_shape(local(value)) != _real_shape(local(param)):
            return f"it is {_describe(param)} but its {name} is {_describe(value)}"
        elif name in moments:
            if fault := blocks.fault(param, held, name, moments[name].signed):
                return fault
        elif ("float" in operand.dtype) != ("float" in dtype_name(value.dtype)) or value.dtype == torch.uint8:
            return f"{name} is {value.dtype}, not torch.{operand.dtype}"
    return None


def _sharing_fault(param: Tensor, held: Mapping[str, Any], recipe: Recipe) -> str | None:
    for name, operand in recipe.state_of(param).items() if held else ():
        value = held.get(name)
        is_shared_array = operand.scope == Scope.ELEMENT and isinstance(value, Tensor) and is_shared(value)
        if is_shared_array and (dtype_name(held[name].dtype), held[name].device) != (operand.dtype, param.device):
            return f"its {name} is in shared memory, and would leave it to become {operand.dtype} on {param.device}"
    return None


def _real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def _describe(tensor: Tensor) -> str:
    return f"{'a sharded ' * is_sharded(tensor)}{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
