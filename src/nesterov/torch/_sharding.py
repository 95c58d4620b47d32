"""What changes when a parameter is a DTensor, or an optimizer holds one process's part of a model."""

import inspect
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nesterov.kernels.graph import BLOCK

from ._views import is_sharded, local, memory_order, real


def has_other_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def dtensor(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    whole = torch.empty(shape, device="meta")  # with uneven shards, no process can infer the shape
    return dist.tensor.DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())


def _sharded_dims(param: Any) -> set[int]:
    return {placement.dim for placement in param.placements if not placement.is_replicate()}


def whole_elements(param: Tensor) -> int:
    """The elements in the dimensions that no process splits."""
    split = _sharded_dims(param) if is_sharded(param) else ()
    return math.prod(size for dim, size in enumerate(real(param).shape) if dim not in split)


def _scale_shape(param: Tensor, shape: Sequence[int]) -> list[int]:
    split = _sharded_dims(param)
    return [size if dim in split else 1 for dim, size in enumerate(shape)] + [-(-whole_elements(param) // BLOCK)]


def new_scales(param: Any) -> Tensor:
    """Room for the scales of 8-bit state.

    For a DTensor the global shape is the same at every world size. So torch.distributed.checkpoint can always
    read it, and leaves it to `block_shards` to say whether the result means anything.
    """
    if not is_sharded(param):
        return torch.zeros(-(-real(param).numel() // BLOCK), dtype=torch.float32, device=param.device)
    shard = torch.zeros(_scale_shape(param, local(param).shape), dtype=torch.float32, device=param.device)
    scales: Tensor = dtensor(shard, param.device_mesh, param.placements, _scale_shape(param, param.shape))
    return scales


def block_shards(param: Any) -> str:
    """Names the sharding that 8-bit blocks were cut for, or is empty if they are those of the whole tensor."""
    if not is_sharded(param) or not _sharded_dims(param):
        return ""
    if _sharded_dims(param) == {0} and whole_elements(param) % BLOCK == 0 and local(param).is_contiguous():
        return ""
    return f"{tuple(param.device_mesh.shape)} processes, {param.placements}, order {memory_order(local(param))}"


def placed_like(grad: Any, param: Any) -> Tensor:
    """Finish a pending reduction, as any operation that combined the two would."""
    if is_sharded(param) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    result: Tensor = grad
    return result


def zero_redundancy_group() -> Any:
    """The process group of the ZeroRedundancyOptimizer that is constructing this optimizer, if one is.

    It tells its inner optimizer nothing, and a norm of one partition would be silently wrong.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_code.co_filename == module.__file__:
            return frame.f_locals["self"].process_group
        frame = frame.f_back
    return None


def norm_group(params: Sequence[Any]) -> Any:
    """The processes over which the parameters are spread, or None if this one holds them all."""
    if any(getattr(p, "_fsdp_flattened", False) or getattr(p, "_is_flat_param", False) for p in params):
        raise ValueError("max_grad_norm cannot see FSDP1's shards; use fully_shard, or FSDP's clip_grad_norm_")
    meshes = [param.device_mesh for param in params if is_sharded(param)]
    if not meshes:
        return None
    widest = max(meshes, key=lambda mesh: mesh.size())
    ranks = {rank for mesh in set(meshes) for rank in mesh.mesh.flatten().tolist()}
    if widest.size() == dist.get_world_size():
        return dist.group.WORLD
    if len(ranks) > widest.size():
        raise ValueError("max_grad_norm needs one parameter whose device mesh spans those of all the others")
    return (widest if widest.ndim == 1 else widest._flatten()).get_group()


def share_of_norm(param: Any, group: Any) -> float:
    """One over the number of processes in the group that hold the same elements."""
    if group is None:
        return 1.0
    placed = zip(param.device_mesh.shape, param.placements, strict=True) if is_sharded(param) else ()
    return math.prod(size for size, placement in placed if not placement.is_replicate()) / int(group.size())
