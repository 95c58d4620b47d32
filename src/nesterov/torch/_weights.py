"""The versions of the weights that an optimizer holds: with extra bits, averaged, or ahead."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nesterov.kernels import plain, storage
from nesterov.kernels.plain import TorchOps
from nesterov.kernels.step import average_only

from . import _state
from ._recipe import Group
from ._row import Row
from ._views import in_order, local, real


@contextmanager
def restoring(params: Sequence[Tensor]) -> Iterator[None]:
    """Put the exact weights back afterwards, whatever happens."""
    originals = [param.detach().clone() for param in params]
    try:
        yield
    finally:
        with torch.no_grad():
            for param, original in zip(params, originals, strict=True):
                param.copy_(original)


@torch.no_grad()
def average_idle(groups: Sequence[Group], state: Mapping[Tensor, Any], grad_factor: Tensor | None) -> None:
    """Update the averages that the step passed over for want of a gradient."""
    gate = {} if grad_factor is None else {"grad_factor": grad_factor}
    for group in groups:
        for param in group["params"] if group.get("ema_decay") is not None else ():
            if param.grad is None and "ema" in (held := state.get(param, {})):
                stored = {"weight": param, **{name: held[name] for name in ("ema", "correction") if name in held}}
                operands = {name: torch.atleast_1d(real(local(tensor))) for name, tensor in stored.items()}
                plain.run(average_only, operands, {"ema_decay": group["ema_decay"], **gate})


def _corrected(model: nn.Module, rows: Sequence[Row]) -> dict[str, Row]:
    by_param = {row.param: row for row in rows if "correction" in row.buffers}
    named = {name: by_param[p] for name, p in model.named_parameters(remove_duplicate=False) if p in by_param}
    if not named:
        raise ValueError("this needs weight_correction=True, and the model whose bfloat16 weights it corrects")
    return named


@torch.no_grad()
def export_float32(model: nn.Module, rows: Sequence[Row]) -> dict[str, Any]:
    corrected = _corrected(model, rows)
    exported = {
        name: value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
        for name, value in model.state_dict().items()
    }
    for name, row in corrected.items():
        in_order(exported[name], row.order()).copy_(storage.read_weight(TorchOps, row.operands()))
    return exported


@torch.no_grad()
def import_float32(
    model: nn.Module, weights: Mapping[str, Any], rows: Sequence[Row], state: MutableMapping[Tensor, Any]
) -> None:
    corrected, current = _corrected(model, rows), model.state_dict()
    if differing := sorted(current.keys() ^ weights.keys()):
        raise ValueError(f"only one of the model and the weights has {', '.join(differing)}")
    for name, value in current.items():
        if isinstance(value, Tensor) and value.shape != weights[name].shape:
            raise ValueError(
                f"{name} is {list(value.shape)} in the model but {list(weights[name].shape)} in the weights"
            )
    model.load_state_dict(weights)
    for name, row in corrected.items():
        if row.param.requires_grad:  # a frozen weight needs no state, and its extra bits would never be read
            _state.complete(row, state)
            stored = row.operands()
            exact = in_order(weights[name].to(row.param.device, torch.float32), row.order())
            for part, value in storage.write_weight(TorchOps, exact, stored, None).items():
                stored[part].copy_(value)
            if "ema" in stored and not row.started:
                stored["ema"].copy_(exact)
