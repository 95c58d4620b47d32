"""Reads and writes the stored formats outside a step, a portion at a time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels import storage
from nesterov.kernels.graph import Program, graph_of
from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.plain import PlainBatch
from nesterov.kernels.storage import Stored, scale_name

from .blocks import order_of
from .sharding import new_scales
from .views import dtype_name, local, memory_order, real


@torch.no_grad()
def _run(program: Program, tensors: Mapping[str, Tensor], order: tuple[int, ...]) -> None:
    views = {name: real(local(tensor)).data for name, tensor in tensors.items()}
    scopes = {name: Scope.BLOCK if name.endswith(scale_name("")) else Scope.ELEMENT for name in views}
    graph = graph_of(program, tuple(Operand(name, dtype_name(t.dtype), scopes[name]) for name, t in views.items()))
    batch = PlainBatch([views["target"].numel()], [order], views["target"].device)
    batch.run(graph.passes[0], {name: [view] for name, view in views.items()})


def filled(param: Tensor, dtype: torch.dtype, device: torch.device, value: float = 0) -> Tensor:
    """An array of state that is laid out like the parameter. Narrow state of complex weights is real pairs."""
    if param.is_complex() and dtype in (torch.float64, torch.float32):
        return torch.full_like(param, complex(value, value), dtype=dtype.to_complex(), device=device)
    if value:
        return torch.full_like(real(param), value, dtype=dtype, device=device)
    return torch.zeros_like(real(param), dtype=dtype, device=device)


def _copy_moment(stored: Stored) -> dict[str, Any]:
    values = storage.read_moment("source", stored, storage.working_dtype(stored["target"].dtype))
    return storage.write_moments({"target": values}, stored, None)


def converted(
    param: Tensor, held: Mapping[str, Any], name: str, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """A moment in any format, as new tensors in another: the moment and, for 8 bits, its scales."""
    order = memory_order(real(local(param)))
    source = {"source": held[name].to_dense() if held[name].is_sparse else held[name]}
    if not held[name].dtype.to_real().is_floating_point:
        if order_of(param, held) != order and not dtype.is_floating_point:  # the blocks must be cut anew
            return converted(param, converted(param, held, name, torch.float32, device), name, dtype, device)
        order, source[scale_name("source")] = order_of(param, held), held[scale_name(name)]
    new = {name: filled(param, dtype, device)}
    if not dtype.is_floating_point:
        new[scale_name(name)] = new_scales(param, device)
    targets = dict(zip(("target", scale_name("target")), new.values(), strict=False))
    _run(_copy_moment, {**{key: local(tensor).to(device) for key, tensor in source.items()}, **targets}, order)
    return new


def _weight_parts(param: Tensor, held: Mapping[str, Any]) -> dict[str, Tensor]:
    correction = held.get("correction") if param.dtype == torch.bfloat16 else None
    return {"weight": param} if correction is None else {"weight": param, "correction": correction.to(param.device)}


def _read_weight(stored: Stored) -> dict[str, Any]:
    return {"target": storage.read_weight(stored)}


def exact_weight(param: Tensor, held: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    """A copy of the weight, with the bits that its correction holds."""
    target = filled(param, dtype, param.device)
    _run(_read_weight, {**_weight_parts(param, held), "target": target}, memory_order(real(local(param))))
    return target


def _write_weight(stored: Stored) -> dict[str, Any]:
    return storage.write_weight(stored["target"], stored, None)


def set_exact_weight(param: Tensor, correction: Tensor, exact: Tensor) -> None:
    tensors = {"weight": param, "correction": correction, "target": exact.to(param.device, torch.float32)}
    _run(_write_weight, tensors, memory_order(local(param)))


def finite(weight: Tensor) -> Tensor:
    """The weight as a rule sees it."""
    return weight.masked_fill(weight.isinf(), 0)
