"""Finds a wrapper that gives an optimizer only a part of a model, and tells it nothing.

A norm or an average of one part would be silently wrong. The wrapper is found by holding the optimizer, whatever
its attributes or the calls that led here are named.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from ._engine.recipe import all_params
from ._engine.sharding import Processes, has_other_processes
from ._search import live_instances


def zero_redundancy_of(optimizer: Optimizer) -> Any:
    """The ZeroRedundancyOptimizer whose partition this is, or None."""
    partitioning = sys.modules.get("torch.distributed.optim") if has_other_processes() else None
    holders = _optimizers_holding(optimizer) if partitioning else []
    return next((each for each in holders if isinstance(each, partitioning.ZeroRedundancyOptimizer)), None)  # type: ignore[union-attr]


def refuse_deepspeed(optimizer: Optimizer, feature: str, remedy: str) -> None:
    """For a feature that needs the model's own tensors."""
    for holder in _optimizers_holding(optimizer) if "deepspeed" in sys.modules else []:
        if any(kind.__module__.startswith("deepspeed.") for kind in type(holder).__mro__):
            raise RuntimeError(
                f"DeepSpeed's {type(holder).__name__} steps its own flat copies of parts of the weights, so {feature} "
                f"cannot work under it. {remedy}"
            )


def fsdp_modules() -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return live_instances(lambda kind: fsdp.FSDPModule in type.mro(kind)) if fsdp else []


def _optimizers_holding(optimizer: Optimizer) -> list[Any]:
    candidates = live_instances(lambda kind: any("Optimizer" in base.__name__ for base in type.mro(kind)))
    return [each for each in candidates if any(part is optimizer for part in getattr(each, "__dict__", {}).values())]


def partition_holders(wrapper: Any) -> Processes:
    return Processes((wrapper.process_group,), all_params(wrapper.param_groups)[0].device.type)


def gather_partitions(wrapper: Any, partition: Optimizer) -> None:
    """Send each parameter from the process that steps it to the others."""
    own, params, group = (
        set(all_params(partition.param_groups)),
        all_params(wrapper.param_groups),
        wrapper.process_group,
    )
    places: list[Any] = [None] * group.size()
    dist.all_gather_object(places, [place for place, param in enumerate(params) if param in own], group)
    for rank, owned in enumerate(places):
        for place in owned:
            dist.broadcast(params[place].detach(), group=group, group_src=rank)
