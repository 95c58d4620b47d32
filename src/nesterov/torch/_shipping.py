"""What the callbacks for trainers share: showing an optimizer's average for a while, and keeping it at the end."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import _averages
from ._engine.state import AVERAGE
from ._norms import RecentPasses, norms_of, own_buffers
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
    """The averages of a model's optimizers. Batch norm's statistics for them come from the last forward passes."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Any], norm_batches: int) -> None:
        self._model, self._optimizers = model, [*filter(_has_average, map(_unwrapped, optimizers))]
        if not self._optimizers:
            raise ValueError("ShipAverage needs an optimizer of nesterov.torch that has ema_decay, or is Schedule-Free")
        if type(norm_batches) is not int or norm_batches < 0:
            raise ValueError(f"norm_batches must be a whole number, not {norm_batches!r}")
        self._passes, self._undo = RecentPasses(model, norm_batches), ExitStack()
        self._is_shown = False
        self.saved_statistics: Mapping[str, Tensor] = {}
        """Those of the checkpoint that a run has resumed from. They serve until it has trained on a batch."""

    def statistics(self) -> dict[str, Tensor]:
        """The norms' buffers, by their names in the model."""
        of_norms = {id(buffer) for norm in norms_of(self._model) for buffer in norm.buffers()}
        return {name: buffer for name, buffer in self._model.named_buffers() if id(buffer) in of_norms}

    def train(self) -> None:
        self.hide()
        for optimizer in self._optimizers:
            if isinstance(optimizer, ScheduleFreeOptimizer):
                optimizer.train()

    def show(self) -> None:
        if self._is_shown:
            return
        self._is_shown = True
        try:
            with torch.inference_mode(False):
                for optimizer in self._optimizers:
                    self._undo.enter_context(optimizer.averaged_weights())
                self._show_statistics()
        except BaseException:
            self.hide()
            raise

    def _show_statistics(self) -> None:
        if self._passes or self.saved_statistics:
            self._undo.enter_context(own_buffers(self._model))
        if self._passes:
            self._passes.replay()
        else:
            for name, buffer in self.statistics().items():
                buffer.copy_(self.saved_statistics.get(name, buffer))

    def hide(self) -> None:
        self._is_shown = False
        with torch.inference_mode(False):
            self._undo.close()

    @contextmanager
    def shown(self) -> Iterator[None]:
        self.show()
        try:
            yield
        finally:
            self.hide()

    def keep(self, before_replacing: Callable[[], object] = lambda: None) -> None:
        """Leave the model with the average for good. `before_replacing` sees the weights that training needs."""
        stepped = [param for optimizer in self._optimizers for param in _averages.params_averaged_by(optimizer)]
        with self.shown():
            averages = [tensor.detach().clone() for tensor in (*stepped, *self._model.buffers())]
        for optimizer in self._optimizers:
            if isinstance(optimizer, ScheduleFreeOptimizer):
                optimizer.eval()  # so that train() finds the way back
        before_replacing()
        copy_each([*stepped, *self._model.buffers()], averages)

    def restart(self) -> None:
        """For weights that come from elsewhere."""
        for held in (held for optimizer in self._optimizers for held in optimizer.state.values()):
            for name in AVERAGE:
                held.pop(name, None)

    def close(self) -> None:
        self.hide()
        self._passes.remove()
