"""Evaluates a momentum schedule at the step that each tensor is about to take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.gpu import is_capturing
from nesterov.schedules import Schedule, checked_momentum


def momenta(schedule: Callable[[Any], Any], counters: Sequence[Tensor]) -> Any:
    """Two rows, μ_t and μ_{t+1}: lists for counters on the host, and a tensor for those on a device."""
    if counters[0].is_cpu and not (torch.compiler.is_compiling() and isinstance(schedule, Schedule)):
        return _on_host(schedule, [*map(Tensor.item, counters)])
    taken = torch.stack(list(counters)).double()
    steps = torch.stack([taken + 1, taken + 2])
    try:
        return torch.zeros_like(steps).add_(schedule(steps))
    except (TypeError, ValueError, RuntimeError) as error:  # it branches on t, or calls `math`
        if is_capturing(steps.device):
            raise RuntimeError("to be captured, a momentum_schedule must accept a tensor of steps") from error
        return steps.new_tensor(_on_host(schedule, taken.tolist()))


def _on_host(schedule: Callable[[int], float], taken: list[Any]) -> list[list[float]]:
    distinct = set(taken)
    values = {t: checked_momentum(schedule, int(t)) for t in {done + k for done in distinct for k in (1, 2)}}
    return [[values[done + k] for done in taken] for k in (1, 2)]
