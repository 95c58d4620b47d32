"""Shows and exports the averages that `ema_decay` keeps."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nesterov.kernels.whole import holding_signals

from . import _wrappers
from ._engine.recipe import all_params
from ._engine.views import is_sharded
from ._norms import norms_of, own_buffers, recompute_statistics
from ._weights import copy_each


def averages_of(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """A parameter that no averaged step has seen yet is its own average, and is left out."""
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    if not groups:
        raise ValueError("there is no average to show; construct the optimizer with ema_decay=")
    held = {param: optimizer.state.get(param, {}) for group in groups for param in group["params"]}
    return {param: state["ema"] for param, state in held.items() if "ema" in state and state.get("ema_weight", 1) > 0}


def params_averaged_by(optimizer: Optimizer) -> list[Tensor]:
    """Those of other processes' partitions too."""
    groups = (_wrappers.zero_redundancy_of(optimizer) or optimizer).param_groups
    return [*dict.fromkeys(all_params(groups))]


@contextmanager
def showing(optimizer: Optimizer, averages: Mapping[Tensor, Tensor]) -> Iterator[None]:
    wrapper = _wrappers.zero_redundancy_of(optimizer)
    params = params_averaged_by(optimizer) if wrapper else [*averages]
    # On the host, so that a device holds just one more copy of the weights.
    originals = [p.detach().clone() if is_sharded(p) else p.detach().to("cpu", copy=True) for p in params]
    undo = ExitStack()
    try:
        undo.callback(copy_each, params, originals)
        for module in _wrappers.fsdp_modules() if any(map(is_sharded, params)) else ():
            module.reshard()  # after a forward pass it may keep whole weights, which it would not gather anew
            undo.callback(module.reshard)
        copy_each([*averages], [*averages.values()])
        if wrapper:
            _wrappers.gather_partitions(wrapper, optimizer)
        for param in params:
            _lend_own_memory(param, undo)
        yield
    finally:
        holding_signals(undo.close)


def _lend_own_memory(param: Tensor, undo: ExitStack) -> None:
    """`model.state_dict()` shares the parameters' memory, and must go on holding the average afterwards."""
    if is_sharded(param):  # FSDP keeps the address of the shard, so here it is the state dict that gets a copy
        undo.callback(vars(param).pop, "detach", None)
        vars(param)["detach"] = lambda: Tensor.detach(param).clone()
    else:
        undo.callback(setattr, param, "data", param.data)
        with torch.inference_mode(False):
            param.data = param.detach().clone()


@torch.no_grad()
def exported(
    model: nn.Module, optimizer: Optimizer, averages: Mapping[Tensor, Tensor], batches: Iterable[Any] | None
) -> dict[str, Any]:
    """The model must be showing the averages."""
    named = dict(model.named_parameters(remove_duplicate=False))
    if set(named.values()).isdisjoint(all_params(optimizer.param_groups)):
        raise ValueError("the optimizer steps none of this model's parameters")
    with own_buffers(model):
        if batches is not None:
            recompute_statistics(model, norms_of(model), _forward_passes(model, batches))
        entries = model.state_dict()
        for name, value in entries.items():
            entries[name] = _wide_copy(averages.get(named.get(name), value))  # type: ignore[arg-type]
        return entries


def _wide_copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(
        torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else value.dtype, copy=True
    )


def _forward_passes(model: nn.Module, batches: Iterable[Any]) -> Iterator[Callable[[], None]]:
    for batch in batches:
        yield partial(_forward, model, batch)


def _forward(model: nn.Module, batch: Any) -> None:
    device = next(model.parameters()).device

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, tuple | list) else batch))
