"""Tries a task and its optimizers on one batch before any run: to find mistakes, and to recognise the task later."""

import hashlib
import math
from itertools import filterfalse

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.descent import autocast, batch_loss
from nesterov.lab.compare.manifest import FirstBatch
from nesterov.lab.compare.runs import Settings
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.errors import LabError, TaskError, blaming
from nesterov.lab.task.batches import describe, moved


class Rehearsal:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.task, self.device = trainer, trainer.task, trainer.device

    def check_task(self) -> None:
        """Try the model and the loss on one batch, so that a mistake shows before any run starts."""
        model = self.trainer.model(seed=0)
        if _stateful_parts(model) & _stateful_parts(self.trainer.model(seed=0)):
            raise TaskError("model() must build a new model on each call, or one run would continue another")
        for name, feed in (("train", self.task.train_feed), ("validation", self.task.validation_feed)):
            batch = moved(feed.first(), self.device)
            given = f"batch_loss, given a {name} batch of {describe(batch)}"
            with autocast(self.task, self.device):
                arguments = model, batch
                if self.task.loss is not None:
                    with blaming(f"the model, given {name} inputs of {describe(batch[0])}"):
                        arguments = self.task.arguments(model, batch)
                    given = f"the loss, given {name} targets of {describe(batch[1])}"
                with blaming(given):
                    loss = self.task.loss_function(*arguments)
            if not isinstance(loss, Tensor) or loss.ndim != 0 or not loss.requires_grad:
                raise TaskError("loss must return a scalar tensor that depends on the model's parameters")
            if not loss.isfinite():
                raise TaskError(f"the {name} loss is {loss.item()} before any training; look for NaN in the data")
            with blaming("the backward pass"):
                loss.backward()
        if metric := self.task.metric:
            with blaming("the metric, which must return one number"), torch.no_grad(), autocast(self.task, self.device):
                if not math.isfinite(metric.function(*self.task.arguments(model.eval(), batch))):
                    raise ValueError("it is not finite before any training")

    def shapes_digest(self) -> str:
        """Shows a change of architecture that came from outside the code, such as a configuration file."""
        shapes = [tuple(weights.shape) for weights in filterfalse(is_lazy, self.trainer.model(seed=0).parameters())]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]

    def first_batch(self) -> FirstBatch | None:
        """How the untrained model behaves, unless the task draws on randomness that no seed fixes."""
        first, again = self._try_first_batch(), self._try_first_batch()
        return None if first.contradicts(again) else first

    def warm_up(self, contestant: Contestant) -> None:
        """Take one step, which checks the contestant's options and keeps compilation out of the timings."""
        first = contestant.first_settings
        ends = [{name: span.at(share) for name, span in contestant.ranges.items()} for share in (0.01, 0.99)]
        try:
            for options in ends if contestant.ranges else [{}]:
                descent = self.trainer.descent(contestant, Settings(first.lr, options), seed=0, steps=1)
                descent.follow([(moved(self.task.train_feed.first(), self.device), 1)])
        except Exception as error:
            raise LabError(f"{contestant.label} cannot train this model: {error}") from error

    def _try_first_batch(self) -> FirstBatch:
        model = self.trainer.model(seed=0).train()
        loss = batch_loss(self.task, model, moved(self.task.train_feed.first(), self.device), self.device)
        loss.backward()
        gradients = [weights.grad for weights in model.parameters() if weights.grad is not None]
        size = sum(gradient.cpu().abs().double().sum().item() for gradient in gradients)
        return FirstBatch(self.trainer.hardware(), loss.item(), size)


def _stateful_parts(model: nn.Module) -> set[object]:
    return {*model.parameters(), *(module for module in model.modules() if any(True for _ in module.buffers(False)))}
