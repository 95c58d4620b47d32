"""Puts a model in the state in which its optimizer's user would evaluate it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from nesterov.torch import FusedOptimizer
from nesterov.torch._norms import BATCH_NORMS, own_buffers


def set_mode(optimizer: object, mode: str) -> bool:
    """Call `train()` or `eval()`, and say whether the optimizer has it."""
    if callable(switch := getattr(optimizer, mode, None)):
        switch()
    return callable(switch)


@contextmanager
def final_weights(model: nn.Module, optimizer: object, run_training_batches: Callable[[], None]) -> Iterator[None]:
    if isinstance(optimizer, FusedOptimizer) and optimizer.defaults.get("ema_decay") is not None:
        with optimizer.averaged_weights(), _fresh_statistics(model, run_training_batches):
            yield
    elif set_mode(optimizer, "eval"):
        with _fresh_statistics(model, run_training_batches):
            yield
        set_mode(optimizer, "train")
    else:
        yield


@contextmanager
def _fresh_statistics(model: nn.Module, run_training_batches: Callable[[], None]) -> Iterator[None]:
    """Batch norm's statistics belong to the weights that the average has just replaced."""
    model.train()
    norms = [each for each in model.modules() if isinstance(each, BATCH_NORMS) and each.training]
    with ExitStack() as undo:
        for norm in norms:
            undo.enter_context(own_buffers(norm))
            undo.callback(setattr, norm, "momentum", norm.momentum)
            norm.reset_running_stats()
            norm.momentum = None
        if norms:
            with torch.no_grad():
                run_training_batches()
        yield
