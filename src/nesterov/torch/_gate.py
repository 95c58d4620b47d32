"""Unscaling, clipping and skipping, reduced to one factor for every gradient. No step waits for it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._recipe import Group
from ._sharding import zero_redundancy_group


def max_grad_norm(groups: Sequence[Group]) -> Any:
    limits = [group.get("max_grad_norm") for group in groups]
    if limits.count(limits[0]) != len(limits):
        raise ValueError(f"max_grad_norm limits the norm over all groups, so they must agree; they have {limits}")
    return limits[0]


class Gate:
    def __init__(self) -> None:
        self.norm: Tensor | None = None
        self.skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        self._partition_group = zero_redundancy_group()

    def factor(
        self,
        device: torch.device,
        limit: float | None,
        sums_of_squares: tuple[list[Tensor], Any] | None,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> Tensor:
        """What to multiply the gradients by, or NaN to skip the step."""
        if device.type != "cuda":
            device = torch.device("cpu")  # not every device has float64
        factor = torch.ones((), dtype=torch.float64, device=device)
        if grad_scale is not None:
            factor = factor / grad_scale.to(device).reshape(())
        if found_inf is not None:
            factor = factor.masked_fill(found_inf.to(device).reshape(()) != 0, math.nan)
        if limit is not None and sums_of_squares is not None:
            sums, mesh_group = sums_of_squares
            total = sum((part.to(device) for part in sums), torch.zeros_like(factor))
            if (group := mesh_group or self._partition_group) is not None:
                dist.all_reduce(total, group=group)
            norm = total.sqrt() * factor
            # As torch.nn.utils.clip_grad_norm_, except that inf - inf turns an infinite norm into a skip.
            factor = factor * (limit / (norm + 1e-6)).clamp(max=1) + (norm - norm).detach()
            self.norm = norm.detach()
        self.skipped = self.skipped.to(device).add_(factor.isnan())
        return factor
