"""Finds a wrapper that gives an optimizer only a part of a model, and tells it nothing.

A norm or an average of one part would be silently wrong. The wrapper is found by holding the optimizer, whatever
its attributes or the calls that led here are named.
"""

import gc
import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ._engine.sharding import Processes, has_other_processes


def zero_redundancy_of(optimizer: Optimizer) -> Any:
    """The ZeroRedundancyOptimizer whose partition this is, or None. Under DeepSpeed this raises."""
    partitioning = sys.modules.get("torch.distributed.optim") if has_other_processes() else None
    if partitioning is None and "deepspeed" not in sys.modules:
        return None
    for holder in _optimizers_holding(optimizer):
        if partitioning and isinstance(holder, partitioning.ZeroRedundancyOptimizer):
            return holder
        if any(kind.__module__.startswith("deepspeed.") for kind in type(holder).__mro__):
            raise RuntimeError(
                f"DeepSpeed's {type(holder).__name__} steps its own copies of parts of the weights, so max_grad_norm "
                "and ema_decay cannot see the model. Leave them out, and set gradient_clipping in DeepSpeed's config"
            )
    return None


def _optimizers_holding(optimizer: Optimizer) -> list[Any]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if any("Optimizer" in base.__name__ for base in type.mro(kind))}
    candidates = (each for each in objects if type(each) in kinds)
    return [each for each in candidates if any(part is optimizer for part in getattr(each, "__dict__", {}).values())]


def _params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def partition_holders(wrapper: Any) -> Processes:
    return Processes((wrapper.process_group,), _params_of(wrapper)[0].device.type)


def gather_partitions(wrapper: Any, partition: Optimizer) -> None:
    """Send each parameter from the process that steps it to the others."""
    own, params, group = set(_params_of(partition)), _params_of(wrapper), wrapper.process_group
    places: list[Any] = [None] * group.size()
    dist.all_gather_object(places, [place for place, param in enumerate(params) if param in own], group)
    for rank, owned in enumerate(places):
        for place in owned:
            dist.broadcast(params[place].detach(), group=group, group_src=rank)
