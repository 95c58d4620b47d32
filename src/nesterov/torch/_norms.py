"""Computes batch norm's statistics anew, since they belong to the training weights and not to their average."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def norms_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "track_running_stats", False)]


@contextmanager
def own_buffers(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield


@torch.no_grad()
def recompute_statistics(model: nn.Module, norms: list[Any], forward_passes: Iterable[Callable[[], object]]) -> None:
    """The `norms` train, and all other layers behave as they will when the model is used."""
    if not norms:
        return
    count = 0
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))  # a DataLoader draws its seed from there
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = module in norms
        for norm in norms:
            undo.callback(setattr, norm, "momentum", norm.momentum)
            norm.reset_running_stats()
        for count, forward in enumerate(forward_passes, 1):
            for norm in norms:  # an equal share for each batch
                norm.momentum = None if isinstance(norm, BATCH_NORMS) else 1 / count
            forward()
    if not count:
        raise ValueError("batches is empty, so there is nothing to compute batch-norm statistics from")


class RecentPasses:
    """The last forward passes in training, as they were really made: of the model, or else of its parts."""

    def __init__(self, model: nn.Module, count: int) -> None:
        watched = [module for module in (model, *_parts_of(model)) if count and norms_of(module)]
        self._passes = {module: deque[Callable[[], object]](maxlen=count) for module in watched}
        self._trained: dict[nn.Module, list[nn.Module]] = {}
        self._depth = 0
        # A bound method would be copied, with all that it holds, into each deep copy of the model.
        self._hooks = [m.register_forward_pre_hook(lambda *call: self._enter(*call), with_kwargs=True) for m in watched]
        self._hooks += [m.register_forward_hook(lambda *_: self._leave(), always_call=True) for m in watched]

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1 or module not in self._passes:
            return
        if trained := [norm for norm in norms_of(module) if norm.training]:  # a frozen norm keeps its statistics
            device = next(module.buffers()).device.type
            autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            keywords = {name: _detached(value) for name, value in keywords.items()}
            self._trained[module] = trained
            self._passes[module].append(partial(autocast(module.__call__), *map(_detached, args), **keywords))

    @torch.compiler.disable
    def _leave(self) -> None:
        self._depth -= 1

    def __bool__(self) -> bool:
        return bool(self._trained)

    def replay(self) -> None:
        self._depth = 1  # so that these passes are not recorded
        try:
            for module, norms in self._trained.items():
                recompute_statistics(module, norms, self._passes[module])
        finally:
            self._depth = 0

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _parts_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
