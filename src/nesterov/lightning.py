"""The optimizers of `nesterov.torch` under Lightning's `Trainer`."""

from copy import deepcopy
from typing import Any

from nesterov._extras import requiring

with requiring("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer

from nesterov.torch._shipping import Average

__all__ = ["ShipAverage"]

_TRAINING_WEIGHTS = "training_state_dict"


class ShipAverage(Callback):
    """Validates and saves the average that `ema_decay` keeps, or Schedule-Free's evaluation weights.

    A checkpoint's `state_dict` is the average, which `load_from_checkpoint` therefore loads. The weights that training
    goes on from are beside it, and this callback restores them when `fit` resumes. After `fit` the module holds the
    average.

    Args:
        norm_batches: From how many of the last training batches batch norm's statistics are computed for the average.
    """

    def __init__(self, norm_batches: int = 8) -> None:
        self._norm_batches = norm_batches
        self._average: Average | None = None
        self._loaded_average: dict[str, Any] = {}
        self._last_weights: dict[str, Any] | None = None  # those that the average replaced at the end of `fit`

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop(trainer)
        self._average = Average(module, trainer.optimizers, self._norm_batches)
        loaded, self._loaded_average, self._last_weights = self._loaded_average, {}, None
        self._average.saved_statistics = {name: loaded[name] for name in self._average.statistics() if name in loaded}
        # Callbacks hear nothing of a checkpoint that has weights only, so the average goes in where they are read.
        self._training_weights = trainer.strategy.lightning_module_state_dict
        vars(trainer.strategy)["lightning_module_state_dict"] = self._averaged_weights

    def _averaged_weights(self) -> dict[str, Any]:
        assert self._average
        with self._average.shown():
            return self._training_weights()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._average:
            self._average.train()

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._average:
            self._average.show()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._average:
            self._average.hide()

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average:
            checkpoint[_TRAINING_WEIGHTS] = self._training_weights()
        elif self._last_weights is not None:
            checkpoint[_TRAINING_WEIGHTS] = self._last_weights

    def state_dict(self) -> dict[str, Any]:
        """Lightning warns if a run resumes without a callback that had state."""
        return {"format": 1}

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and _TRAINING_WEIGHTS in checkpoint:
            self._loaded_average = checkpoint["state_dict"]
            trainer.strategy.load_model_state_dict({"state_dict": checkpoint[_TRAINING_WEIGHTS]}, module.strict_loading)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._average:
            self._average.keep(before_replacing=self._remember_weights)
        self._stop(trainer)

    def _remember_weights(self) -> None:
        self._last_weights = deepcopy(self._training_weights())

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if self._average:
            self._average.hide()

    def _stop(self, trainer: Trainer) -> None:
        if self._average:
            self._average.close()
        self._average = None
        vars(trainer.strategy).pop("lightning_module_state_dict", None)
