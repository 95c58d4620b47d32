"""Evens out the rows of an orthogonal step (NorMuon, arXiv 2510.05491)."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._engine.sharding import dtensor
from .._engine.views import is_sharded
from .routes import Route
from .sharding import stacked_placements

KEY = "row_avg_sq"
_DECAY, _EPS = 0.95, 1e-10


def state_shape(route: Route, shape: torch.Size) -> torch.Size:
    """One number for each row. Every process of a sharded model holds them all."""
    return shape[:-1] if route == "stack" else shape[:1]


def check(route: Route, param: Tensor, states: list[Any]) -> None:
    shape = state_shape(route, param.shape)
    if any(KEY in held and getattr(held[KEY], "shape", None) != shape for held in states):
        raise ValueError(f"a parameter of {list(param.shape)} needs a {KEY} of {list(shape)}")


@torch.no_grad()
def normalize(steps: Tensor, route: Route, like: Any, states: list[Any], grad_factor: Any) -> None:
    """Divide each row of stacked steps by its running root mean square, and keep each matrix's norm."""
    shape = (len(steps), *state_shape(route, like.shape))
    columns = tuple(range(len(shape), steps.dim()))
    old = torch.stack([_running(held, shape[1:], steps.device) for held in states])
    squares = _row_sums_of_squares(steps, columns, like) / max(1, math.prod(like.shape[len(shape) - 1 :]))
    running = old.lerp(squares, 1 - _DECAY)
    if isinstance(grad_factor, Tensor):
        running = torch.where(grad_factor.to(old.device).isnan(), old, running)
    elif grad_factor is not None and math.isnan(grad_factor):  # a skipped step leaves no trace
        return
    for held, new in zip(states, running, strict=True):
        held[KEY].copy_(new)

    scales = 1 / (running.sqrt() + _EPS)
    before, after = (total.sum(-1, keepdim=True).sqrt() for total in (squares, squares * scales * scales))
    scales = (scales * before / (after + _EPS)).reshape(*shape, *[1] * len(columns))
    steps.mul_(_own_part(scales, like).to(steps.device) if is_sharded(like) else scales)


def _running(held: dict[str, Any], shape: tuple[int, ...], device: torch.device) -> Any:
    with torch.inference_mode(False):
        held[KEY] = held[KEY].to(device, torch.float32) if KEY in held else torch.zeros(shape, device=device).float()
    return held[KEY]


def _row_sums_of_squares(steps: Tensor, columns: tuple[int, ...], like: Any) -> Any:
    if not is_sharded(like):
        return torch.linalg.vector_norm(steps, dim=columns, dtype=torch.float32).square_()
    squares = dtensor(steps.float().square(), like.device_mesh, stacked_placements(like), (len(steps), *like.shape))
    return squares.sum(columns).full_tensor().to(steps.device)


def _own_part(scales: Tensor, like: Any) -> Any:
    shape, mesh = (len(scales), *like.shape), like.device_mesh
    whole = dtensor(scales.expand(shape).contiguous(), mesh, [dist.tensor.Replicate()] * mesh.ndim, shape)
    return whole.redistribute(placements=stacked_placements(like)).to_local()
