"""The steps of one run: the schedule, the forward and backward passes, clipping and the optimizer."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.evaluation import set_mode
from nesterov.lab.compare.runs import Settings
from nesterov.lab.task import Task
from nesterov.lab.task.schedule import rate_factor
from nesterov.torch import EGD


def autocast(task: Task, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, task.autocast) if task.autocast else nullcontext()


def batch_loss(task: Task, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    with autocast(task, device):
        return task.loss_function(*task.arguments(model, batch))


class Descent:
    """A model and its optimizer, on a schedule that is complete after `steps`."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        contestant: Contestant,
        settings: Settings,
        steps: int,
        device: torch.device,
        ignores_closures: bool,
    ) -> None:
        self.model, self.optimizer, self.steps_taken = model, contestant.build(model, settings, task), 0
        self._task, self._device, self._ignores_closures = task, device, ignores_closures
        self._clipping = None if contestant.clips_itself else task.max_grad_norm
        warmup = 0 if contestant.task_schedule == "none" else task.warmup
        decay = task.decay if contestant.task_schedule == "full" else None
        self._factor = partial(rate_factor, steps=steps, warmup=warmup, decay=decay)
        self._peaks = [(group, group["lr"]) for group in self.optimizer.param_groups] if warmup or decay else []
        self._losses: dict[int, tuple[Tensor, int]] = {}
        set_mode(self.optimizer, "train")

    def follow(self, batches: Iterable[tuple[Any, int]]) -> tuple[float, int]:
        """Step once on each batch; return the loss summed over the examples, and their number."""
        self._losses.clear()
        self.model.train()
        for batch, size in batches:
            for group, peak in self._peaks:
                group["lr"] = peak * self._factor(self.steps_taken)
            if self._ignores_closures:
                self._closure(batch, size)
                self.optimizer.step()
            else:
                self.optimizer.step(partial(self._closure, batch, size))
            self.steps_taken += 1
        losses = self._losses.values()
        return sum(loss.item() * size for loss, size in losses), sum(size for _, size in losses)

    def _closure(self, batch: Any, size: int) -> Tensor:
        # A hand-written step may call this under no_grad, and may not return the loss.
        with torch.enable_grad():
            self.optimizer.zero_grad()
            loss = batch_loss(self._task, self.model, batch, self._device)
            # EGD differentiates the loss itself, twice.
            if not isinstance(self.optimizer, EGD):
                loss.backward()
        if self._clipping:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._clipping)
        self._losses.setdefault(self.steps_taken, (loss.detach(), size))
        return loss
