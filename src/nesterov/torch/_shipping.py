"""What the callbacks for trainers share: showing an optimizer's average for a while, and keeping it at the end."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from . import _averages
from ._optimizer import FusedOptimizer
from ._schedule_free import ScheduleFreeOptimizer
from ._weights import copy_each


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers call theirs `optimizer`, and ZeroRedundancyOptimizer's is `optim`."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
    return optimizer if inner is None else _unwrapped(inner)


def _has_average(optimizer: Any) -> bool:
    if not isinstance(optimizer, FusedOptimizer):
        return False
    averages = any(group.get("ema_decay") is not None for group in optimizer.param_groups)
    return averages or isinstance(optimizer, ScheduleFreeOptimizer)


class Average:
    """The averages of a model's optimizers. Batch norm's statistics for them come from the last training batches."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Any], norm_batches: int) -> None:
        self._model, self._optimizers = model, [*filter(_has_average, map(_unwrapped, optimizers))]
        if not self._optimizers:
            raise ValueError("ShipAverage needs an optimizer of nesterov.torch that has ema_decay, or is Schedule-Free")
        if type(norm_batches) is not int or norm_batches < 0:
            raise ValueError(f"norm_batches must be a whole number, not {norm_batches!r}")
        self._all_norms = _averages.norms_of(model)
        self._trained_norms: list[nn.Module] = []
        self._batches: deque[Any] = deque(maxlen=norm_batches)
        self._undo: ExitStack | None = None

    @property
    def wants_batches(self) -> bool:
        return bool(self._all_norms and self._batches.maxlen)

    def remember(self, batch: Any) -> None:
        """Call it as the model trains on the batch. A norm that is frozen then keeps its statistics."""
        if self._undo is None and (trained := [norm for norm in self._all_norms if norm.training]):
            self._trained_norms = trained
            self._batches.append(batch)

    def train(self) -> None:
        self.hide()
        for optimizer in self._optimizers:
            if isinstance(optimizer, ScheduleFreeOptimizer):
                optimizer.train()

    def show(self) -> None:
        if self._undo is not None:
            return
        undo = self._undo = ExitStack()
        try:
            with torch.inference_mode(False):
                for optimizer in self._optimizers:
                    undo.enter_context(optimizer.averaged_weights())
                if self._batches:
                    undo.enter_context(_averages.own_buffers(self._model))
                    _averages.recompute_statistics(self._model, self._trained_norms, [*self._batches])
        except BaseException:
            self.hide()
            raise

    def hide(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            with torch.inference_mode(False):
                undo.close()

    @contextmanager
    def shown(self) -> Iterator[None]:
        self.show()
        try:
            yield
        finally:
            self.hide()

    def keep(self) -> None:
        """Leave the model with the average for good."""
        stepped = [param for optimizer in self._optimizers for param in _averages.params_averaged_by(optimizer)]
        with self.shown():
            averages = [tensor.detach().clone() for tensor in (*stepped, *self._model.buffers())]
        for optimizer in self._optimizers:
            if isinstance(optimizer, ScheduleFreeOptimizer):
                optimizer.eval()  # so that train() finds the way back
        copy_each([*stepped, *self._model.buffers()], averages)
        self._batches.clear()
