"""What the plain path's instructions do, in torch.

An array is a list of tensors. A per-tensor value is a number or a tensor for them all, or a list of either.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from nesterov._torch_compat import FOREACH

from ..evaluation import OPERATORS, Library
from ..nodes import BLOCK, Node

Tensors: TypeAlias = list[Tensor]

ON_LISTS = ("abs", "sqrt", "floor", "exp", "log", "tanh", "sign", "maximum", "minimum")
IN_PLACE = (*ON_LISTS, "mul", "div", "add", "add_scaled", "addcmul", "addcdiv", "lerp")


def on_lists(op: str, in_place: bool) -> Callable[..., Any]:
    if op in _WHOLE:
        return _WHOLE[op]
    function = FOREACH[{"add_scaled": "add"}.get(op, op) + "_" * in_place]
    function = partial(_first_argument if in_place else _as_list, function)
    return partial(_COMBINED[op], function) if op in _COMBINED else function


def _first_argument(function: Callable[..., Any], tensors: Tensors, *args: Any, **options: Any) -> Tensors:
    function(tensors, *args, **options)
    return tensors


def _as_list(function: Callable[..., Any], *args: Any, **options: Any) -> Tensors:
    return [*function(*args, **options)]


def _are_numbers(value: Any) -> bool:
    return not isinstance(value[0] if isinstance(value, list) else value, Tensor)


def _add_scaled(add: Callable[..., Any], total: Tensors, x: Tensors, factor: Any) -> Any:
    return add(total, x, alpha=factor) if isinstance(factor, float) else add(total, FOREACH["mul"](x, factor))


def _add_product(function: Callable[..., Any], total: Tensors, x: Tensors, y: Tensors, factor: Any) -> Any:
    return function(total, x, y, factor) if _are_numbers(factor) else function(total, FOREACH["mul"](x, factor), y, 1)


def _with_each(function: Callable[..., Any], tensors: Tensors, *args: Any) -> Any:
    """For functions that take a list of tensors where they take no single one."""
    return function(tensors, *[[arg] * len(tensors) if isinstance(arg, Tensor) else arg for arg in args])


def _sign(sign: Callable[..., Any], x: Tensors) -> Any:
    nan_or_zero = FOREACH["clamp_min"](FOREACH["clamp_max"](x, 0), 0)  # torch's sign of NaN is 0
    return [*FOREACH["add"](sign(x), nan_or_zero)]


_COMBINED: dict[str, Callable[..., Any]] = {
    **{"add_scaled": _add_scaled, "addcmul": _add_product, "addcdiv": _add_product, "sign": _sign},
    **dict.fromkeys(("lerp", "maximum", "minimum"), _with_each),
}


def _store(targets: Tensors, values: Tensors, proceed: Any = None) -> None:
    if proceed is not None:
        pairs = zip(targets, values, strict=True)
        values = [torch.where(proceed, value, target.clone()) for target, value in pairs]
    if torch.is_grad_enabled():  # the list form has no derivative
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
    else:
        FOREACH["copy_"](targets, values)


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "meta")


def _wide_squares(tensors: Tensors) -> Tensor:
    if has_float64(tensors[0].device):
        return torch.stack(FOREACH["norm"](tensors, 2, dtype=torch.float64)).square()
    peaks = [largest(tensor.abs()).float().clamp(min=1e-30) for tensor in tensors]
    norms = FOREACH["norm"]([tensor / peak for tensor, peak in zip(tensors, peaks, strict=True)], 2)
    return torch.stack([*peaks, *norms]).cpu().double().view(2, -1).prod(0).square()


def largest(tensor: Tensor) -> Tensor:
    return tensor.amax() if tensor.numel() else tensor.new_full((), -math.inf)


_WHOLE: dict[str, Callable[..., Any]] = {
    "store": _store,
    "clone": lambda tensors: [tensor.clone() for tensor in tensors],
    "sum": lambda tensors: torch.stack([tensor.sum() for tensor in tensors]),
    "max": lambda tensors: torch.stack([*map(largest, tensors)]),
    "squares in float32": lambda tensors: torch.stack(FOREACH["norm"](tensors, 2)).square(),
    "squares in float64": _wide_squares,
}


def _spread(value: Tensor, like: Tensor) -> Tensor:
    if value.dim() == 0:
        return value.expand(like.shape)
    return value[:, None].expand(-1, BLOCK).reshape(-1)[: like.numel()].view(like.shape)


def _block_max(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    return (
        (torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK).amax(1)
    )


ON_TENSORS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{name: getattr(torch, name) for name in ("sqrt", "floor", "exp", "log", "tanh", "where", "maximum", "minimum")},
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "finite": lambda x: x.nan_to_num(math.nan, 0, 0),
    "spread": _spread,
    "block_max": _block_max,
}


def each(node: Node, *args: Any) -> Tensors:
    """An operation that has no form for lists."""
    arrays = next(value for value, arg in zip(args, node.args, strict=True) if arg.varies)
    dtype, device = getattr(torch, node.dtype), arrays[0].device
    function = ON_TENSORS.get(node.op) or partial(Tensor.to if node.op == "astype" else Tensor.view, dtype=dtype)

    def for_each_tensor(value: Any, arg: Node) -> Tensors:
        if isinstance(value, list):
            return value if arg.varies else [cast(device, number, arg.dtype) for number in value]
        return [cast(device, value, arg.dtype)] * len(arrays)

    return [*map(function, *map(for_each_tensor, args, node.args))]


def cast(device: torch.device, x: Any, dtype: str) -> Tensor:
    """Numbers reach a device without making the host wait."""
    if isinstance(x, Tensor):
        return x.to(device, getattr(torch, dtype))
    if isinstance(x, np.ndarray) and x.ndim:
        return torch.from_numpy(x).to(device, getattr(torch, dtype), non_blocking=True)
    return torch.full(
        (), x.item() if isinstance(x, np.generic | np.ndarray) else x, dtype=getattr(torch, dtype), device=device
    )


def library_on(device: torch.device) -> Library:
    """For per-tensor values that depend on a tensor."""
    return Library(ON_TENSORS, partial(cast, device))
