"""The callback that switches a Schedule-Free optimizer's modes, as Keras tells an optimizer nothing of validation."""

from collections.abc import Iterator
from typing import Any

import keras

from ._schedule_free import ScheduleFreeOptimizer


class ScheduleFreeModes(keras.callbacks.Callback):  # type: ignore[misc]
    """Calls `train()` for the steps of `fit`, and `eval()` for all else: validation, checkpoints and early stopping.

    If Keras cannot tell the length of an epoch, list it before the callbacks that read the weights.
    """

    _trains = False

    def _switch(self, trains: bool) -> None:
        optimizers = [*_schedule_free_in(self.model.optimizer)]  # on JAX, `model` brings the variables up to date
        if not optimizers:
            raise ValueError("ScheduleFreeModes needs a model that is compiled with a Schedule-Free optimizer")
        for optimizer in optimizers:
            optimizer.train() if trains else optimizer.eval()
        self._trains = trains

    def on_train_begin(self, logs: Any = None) -> None:
        self._switch(trains=False)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._trains:
            self._switch(trains=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        if steps and batch + 1 >= steps:  # before any callback's on_epoch_end, whatever their order
            self._switch(trains=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._switch(trains=False)

    def on_test_begin(self, logs: Any = None) -> None:
        self._switch(trains=False)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._switch(trains=False)


def _schedule_free_in(optimizer: Any) -> Iterator[ScheduleFreeOptimizer]:
    """A `LossScaleOptimizer` wraps one optimizer, and a `MultiOptimizer` several."""
    if isinstance(optimizer, ScheduleFreeOptimizer):
        yield optimizer
    elif hasattr(optimizer, "inner_optimizer"):
        yield from _schedule_free_in(optimizer.inner_optimizer)
    else:
        for inner in getattr(optimizer, "optimizers", ()):
            yield from _schedule_free_in(inner)
