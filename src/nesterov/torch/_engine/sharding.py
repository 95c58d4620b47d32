"""What changes when a parameter is a DTensor."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nesterov._torch_compat import is_fsdp1_shard
from nesterov.kernels.nodes import BLOCK

from .views import is_sharded, local, memory_order, real


class Processes(NamedTuple):
    """Process groups that between them span some processes, and the kind of device that they communicate from."""

    groups: tuple[Any, ...]
    device_type: str

    def reduce(self, values: Tensor, op: str = "sum") -> None:
        """In place. An offloaded shard lies on the host, which NCCL does not serve."""
        sent = values if values.device.type == self.device_type else values.to(self.device_type)
        if op == "max":  # NaN wins no comparison, so it travels as a flag
            sent = torch.stack([sent.nan_to_num(-math.inf, math.inf, -math.inf), sent.isnan().to(sent.dtype)])
        for group in self.groups:
            dist.all_reduce(sent, op=dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group=group)
        values.copy_(sent[0].masked_fill(sent[1] > 0, math.nan) if op == "max" else sent)

    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)


def has_other_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def sharding_of(param: Any) -> Any:
    return (param.device_mesh, param.placements) if is_sharded(param) else None


def holders_of(param: Any) -> Processes | None:
    """The processes that hold the other shards of one tensor."""
    if not is_sharded(param):
        return None
    mesh = param.device_mesh
    split = [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
    return Processes(tuple(map(mesh.get_group, split)), mesh.device_type)


def holders_of_all(params: Sequence[Any]) -> Processes | None:
    """The processes over which the parameters are spread, or None if this one holds them all."""
    if any(map(is_fsdp1_shard, params)):
        raise ValueError("max_grad_norm cannot see FSDP1's shards; use fully_shard, or FSDP's clip_grad_norm_")
    meshes = [param.device_mesh for param in params if is_sharded(param)]
    if not meshes:
        return None
    widest = max(meshes, key=lambda mesh: mesh.size())
    if widest.size() == dist.get_world_size():
        return Processes((dist.group.WORLD,), widest.device_type)
    if len({rank for mesh in set(meshes) for rank in mesh.mesh.flatten().tolist()}) > widest.size():
        raise ValueError("max_grad_norm needs one parameter whose device mesh spans those of all the others")
    return Processes(tuple(widest.get_all_groups()), widest.device_type)


def share_of_norm(param: Any, processes: Processes) -> float:
    """One over the number of these processes that hold the same elements."""
    holders = holders_of(param)
    return (holders.size() if holders else 1) / processes.size()


def dtensor(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """This moves the shard to the mesh's kind of device."""
    whole = torch.empty(shape, device="meta")  # with uneven shards, no process can infer the shape
    return dist.tensor.DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())


def gathered(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def sharded_like(whole: Tensor, like: Any) -> Any:
    """Every process must have the same whole tensor."""
    if not is_sharded(like):
        return whole
    replicas = dtensor(whole, like.device_mesh, [dist.tensor.Replicate()] * like.device_mesh.ndim, whole.shape)
    return replicas.redistribute(placements=like.placements)


def placed_like(grad: Any, param: Any) -> Any:
    """Finish a pending reduction, as any operation that combined the two would."""
    if is_sharded(param) and is_sharded(grad) and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad


def _sharded_dims(param: Any) -> set[int]:
    return {placement.dim for placement in param.placements if not placement.is_replicate()}


def whole_elements(param: Tensor) -> int:
    """The elements in the dimensions that no process splits."""
    split = _sharded_dims(param) if is_sharded(param) else ()
    return math.prod(size for dim, size in enumerate(real(param).shape) if dim not in split)


def _scale_shape(param: Tensor, shape: Sequence[int]) -> list[int]:
    split = _sharded_dims(param)
    return [size if dim in split else 1 for dim, size in enumerate(shape)] + [-(-whole_elements(param) // BLOCK)]


def local_scale_shape(param: Tensor) -> list[int]:
    return _scale_shape(param, local(param).shape) if is_sharded(param) else [-(-real(param).numel() // BLOCK)]


def new_scales(param: Any, device: torch.device) -> Any:
    """Room for the scales of 8-bit state.

    For a DTensor the global shape is the same at every world size. So torch.distributed.checkpoint can always
    read it, and leaves it to `block_shards` to say whether the result means anything.
    """
    scales = torch.zeros(local_scale_shape(param), dtype=torch.float32, device=device)
    if not is_sharded(param):
        return scales
    return dtensor(scales, param.device_mesh, param.placements, _scale_shape(param, param.shape)).to(device)


def block_shards(param: Any) -> int:
    """Identifies the sharding that 8-bit blocks were cut for, or is 0 if they are those of the whole tensor."""
    if not is_sharded(param) or not _sharded_dims(param):
        return 0
    if _sharded_dims(param) == {0} and whole_elements(param) % BLOCK == 0 and local(param).is_contiguous():
        return 0
    mesh = tuple(param.device_mesh.shape)
    return zlib.crc32(f"{mesh} processes, {param.placements}, order {memory_order(local(param))}".encode())
