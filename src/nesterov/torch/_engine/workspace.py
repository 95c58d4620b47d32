"""Where `xp.apply` hands whole tensors to a function: stacks of bounded size, in memory that all of them share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .sharding import dtensor, sharded_like
from .views import is_sharded, local, memory_order


class Transform(Hashable, Protocol):
    """What a function does to tensors like one parameter. Parameters with equal transforms are stacked.

    A function that can take such stacks has a method `for_parameter(param)` that returns one.
    """

    @property
    def order(self) -> tuple[int, ...]:
        """The order of each tensor's dimensions in the stack."""

    @property
    def gain(self) -> float:
        """What the result is multiplied by, in the precision of the step."""

    @property
    def capacity(self) -> int:
        """The most tensors in a stack."""

    def dtype(self, count: int) -> torch.dtype: ...

    def check(self, like: Tensor, states: list[Any]) -> None:
        """Raise if state that it keeps for itself does not fit."""

    def __call__(self, stack: Tensor, like: Tensor, states: list[Any], grad_factor: Any) -> None:
        """Change in place this process's shards of tensors that are placed `like` a parameter.

        It may keep state of its own in `states`, but must leave it as it is if `grad_factor` is NaN.
        """


@dataclass(frozen=True)
class _OneByOne:
    function: Callable[[Tensor], Tensor]
    order: tuple[int, ...]
    precision: torch.dtype
    gain, capacity = 1.0, 1

    def dtype(self, count: int) -> torch.dtype:
        return self.precision

    def check(self, like: Tensor, states: list[Any]) -> None:
        """It keeps no state."""

    def __call__(self, stack: Tensor, like: Any, states: list[Any], grad_factor: Any) -> None:
        (shard,) = slots_of(stack, self.order)
        whole = (
            dtensor(shard, like.device_mesh, like.placements, like.shape).full_tensor() if is_sharded(like) else shard
        )
        result = self.function(whole)
        if not isinstance(result, Tensor) or result.shape != whole.shape:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"the function of xp.apply was given a tensor of {list(whole.shape)} and returned {found}")
        shard.copy_(local(sharded_like(result, like)).clone())


def transform_for(function: Any, param: Tensor) -> Transform:
    if hasattr(function, "for_parameter"):
        return function.for_parameter(param)  # type: ignore[no-any-return]
    if param.is_complex():
        raise RuntimeError("xp.apply does not support complex parameters")
    return _OneByOne(function, memory_order(local(param)), torch.promote_types(param.dtype, torch.float32))


def slots_of(stack: Tensor, order: tuple[int, ...]) -> list[Tensor]:
    """Each tensor of a stack, with its dimensions back in their own order."""
    return [slot.movedim(tuple(range(len(order))), order) for slot in stack]


class Workspace:
    def __init__(self) -> None:
        self._memory: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def stack(self, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Ask for the largest first, and they all share its memory."""
        size = torch.Size(shape).numel()
        if (device, dtype) not in self._memory or len(self._memory[device, dtype]) < size:
            with torch.inference_mode(False):
                self._memory[device, dtype] = torch.zeros(size, device=device, dtype=dtype)
        return self._memory[device, dtype][:size].view(shape)
