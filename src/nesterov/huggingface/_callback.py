"""Makes `Trainer` evaluate and save an optimizer's average."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from nesterov.torch._engine.sharding import gathered, sharded_like
from nesterov.torch._shipping import Average
from nesterov.torch._weights import copy_each

_FOLDER = "average"
_BEST, _STATISTICS = "average_of_best.pt", "average_statistics.pt"


class ShipAverage(TrainerCallback):
    """Evaluates and saves the average that `ema_decay` keeps, or Schedule-Free's evaluation weights.

    Each checkpoint stays as `Trainer` writes it, so training resumes exactly, and gains a folder `average` for
    `from_pretrained`. When training ends the model holds the average; with `load_best_model_at_end`, the best one.

    Args:
        norm_batches: From how many of the last training batches batch norm's statistics are computed for the average.
    """

    def __init__(self, norm_batches: int = 8) -> None:
        self._norm_batches = norm_batches
        self._average: Average | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if state.is_hyper_param_search and args.save_strategy != "no":
            raise ValueError('ShipAverage cannot find the checkpoints of a search; set save_strategy="no"')
        model, optimizer = given["model"], given["optimizer"]
        self._stop(optimizer)
        average = self._average = Average(model, [optimizer], self._norm_batches)
        # No callback runs before an evaluation, but Trainer calls these methods of Accelerate's wrapper.
        vars(optimizer).update(eval=average.show, train=average.train)
        if (statistics := _checkpoint(args, state) / _STATISTICS).exists():
            average.saved_statistics = torch.load(statistics, "cpu")

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._average:
            self._average.hide()

    def on_predict(self, *args: Any, **given: Any) -> None:
        self.on_evaluate(*args[:3])

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if self._average is None:
            return
        model, checkpoint = given["model"], _checkpoint(args, state)
        with self._average.shown():
            weights = {name: gathered(value) for name, value in model.state_dict().items()}
            if args.load_best_model_at_end and state.best_global_step == state.global_step:
                best = [gathered(tensor) for tensor in _changing(model)]
                if args.should_save:
                    torch.save(best, checkpoint / _BEST)
            if args.should_save and (statistics := self._average.statistics()):
                torch.save(statistics, checkpoint / _STATISTICS)
            _save(model, weights, given["processing_class"], checkpoint / _FOLDER, args.should_save)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if self._average is None:
            return
        self._average.keep()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            tensors, best = _changing(given["model"]), torch.load(Path(state.best_model_checkpoint, _BEST), "cpu")
            copy_each(tensors, [*map(sharded_like, best, tensors)])
            self._average.restart()
        self._stop(given["optimizer"])

    def _stop(self, optimizer: Any) -> None:
        if self._average:
            self._average.close()
        self._average = None
        for name in ("eval", "train"):
            vars(optimizer).pop(name, None)


def _checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")


def _changing(model: nn.Module) -> list[Tensor]:
    return [*(param for param in model.parameters() if param.requires_grad), *model.buffers()]


def _save(model: Any, weights: dict[str, Any], processor: Any, folder: Path, is_writer: bool) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(str(folder), state_dict=weights, is_main_process=is_writer)
    elif is_writer:
        folder.mkdir(exist_ok=True)
        torch.save(weights, folder / "pytorch_model.bin")
    if is_writer and processor is not None:
        processor.save_pretrained(folder)
