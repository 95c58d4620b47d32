"""Trades shards of many matrices for a few whole ones and back, so that each is orthogonalised only once."""

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._engine.sharding import dtensor


def change_whole_matrices(change: Callable[[Tensor], None], shards: Tensor, like: Any, matrix: tuple[int, int]) -> None:
    """Change in place a stack of this process's shards of tensors that are placed `like` one parameter."""
    stacked = stacked_placements(like)
    shape = (len(shards), *like.shape)
    # A dimension that only counts matrices, such as that of experts, may stay split.
    dealt = [
        p if p.is_replicate() or math.prod(shape[p.dim + 1 :]) >= math.prod(matrix) else dist.tensor.Shard(0)
        for p in stacked
    ]
    mine = dtensor(shards, like.device_mesh, stacked, shape).redistribute(placements=dealt).to_local().contiguous()
    change(mine)
    shards.copy_(dtensor(mine, like.device_mesh, dealt, shape).redistribute(placements=stacked).to_local())


def stacked_placements(like: Any) -> list[Any]:
    return [*map(_one_dimension_later, like.placements)]


def _one_dimension_later(placement: Any) -> Any:
    if placement.is_replicate():
        return placement
    # FSDP2 over tensor parallelism interleaves its shards.
    interleaving = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **interleaving)
