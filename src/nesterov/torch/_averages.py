"""Shows and exports the averages that `ema_decay` keeps."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nesterov.kernels.whole import holding_signals

from . import _wrappers
from ._engine.views import is_sharded
from ._weights import copy_each


def averages_of(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """A parameter that no averaged step has seen yet is its own average, and is left out."""
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    if not groups:
        raise ValueError("there is no average to show; construct the optimizer with ema_decay=")
    held = {param: optimizer.state.get(param, {}) for group in groups for param in group["params"]}
    return {param: state["ema"] for param, state in held.items() if "ema" in state and state.get("ema_weight", 1) > 0}


@contextmanager
def showing(optimizer: Optimizer, averages: Mapping[Tensor, Tensor]) -> Iterator[None]:
    wrapper = _wrappers.zero_redundancy_of(optimizer)
    params = [*dict.fromkeys(p for group in wrapper.param_groups for p in group["params"])] if wrapper else [*averages]
    # On the host, so that a device holds just one more copy of the weights.
    originals = [p.detach().clone() if is_sharded(p) else p.detach().to("cpu", copy=True) for p in params]
    undo = ExitStack()
    try:
        undo.callback(copy_each, params, originals)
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
    if set(named.values()).isdisjoint(param for group in optimizer.param_groups for param in group["params"]):
        raise ValueError("the optimizer steps none of this model's parameters")
    with _own_buffers(model):
        if batches is not None:
            _recompute_statistics(model, batches)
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


@contextmanager
def _own_buffers(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield


def _recompute_statistics(model: nn.Module, batches: Iterable[Any]) -> None:
    """The layers that keep statistics train, and all others behave as they will when the model is used."""
    norms: list[Any] = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    if not norms:
        return
    device, count = next(model.parameters()).device, 0
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))  # a DataLoader draws its seed from there
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = module in norms
        for norm in norms:
            undo.callback(setattr, norm, "momentum", norm.momentum)
            norm.reset_running_stats()
        for count, batch in enumerate(batches, 1):
            for norm in norms:  # an equal share for each batch
                norm.momentum = None if isinstance(norm, _BATCH_NORMS) else 1 / count
            _forward(model, batch, partial(_moved, device))
    if not count:
        raise ValueError("batches is empty, so there is nothing to compute batch-norm statistics from")


_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _moved(device: torch.device, value: Any) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def _forward(model: nn.Module, batch: Any, moved: Any) -> None:
    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, tuple | list) else batch))
