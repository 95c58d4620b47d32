"""The fields of a task file, and their checks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nesterov.lab.errors import TaskError
from nesterov.lab.task.feed import Examples, Feed
from nesterov.lab.task.schedule import DECAYS, Decay

_BATCH_SIZE = 128


@dataclass(frozen=True)
class Metric:
    """A measure to rank by. `function` takes what the task's loss takes, and returns the mean over a batch."""

    name: str
    function: Callable[[Any, Any], Tensor | float]
    higher_is_better: bool = True


@dataclass(frozen=True, kw_only=True)
class Task:
    """A problem and the recipe that trains it. A task file assigns one to the name `task`.

    Attributes:
        model: Builds a fresh model. It is called once for each run, after the generators are seeded.
        train: A tuple or dict of tensors, anything with a length and indices, or a `DataLoader`.
        validation: The same for the examples by which optimizers are judged.
        loss: `loss(model(inputs), targets)`, the mean over a batch that is such a pair.
        batch_loss: `batch_loss(model, batch)`, in place of `loss`, for any other batch.
        metric: What to rank by in place of the validation loss.
        batch_size: Examples in each step, by default 128. A `DataLoader` has its own.
        epochs: The length of a run, unless the command gives one.
        steps: The same in steps.
        warmup: The fraction of a run over which the rate rises to its peak.
        decay: How the rate then falls to zero.
        autocast: `torch.bfloat16`, for mixed precision.
        max_grad_norm: The limit to which the gradients' global norm is clipped.
        no_decay: `no_decay(name, parameter)` says whether a parameter goes without weight decay.
    """

    model: Callable[[], nn.Module]
    train: Examples
    validation: Examples
    loss: Callable[[Any, Any], Tensor] | None = None
    batch_loss: Callable[[Any, Any], Tensor] | None = None
    metric: Metric | None = None
    batch_size: int | None = None
    epochs: int | None = None
    steps: int | None = None
    warmup: float = 0.0
    decay: Decay | None = None
    autocast: torch.dtype | None = None
    max_grad_norm: float | None = None
    no_decay: Callable[[str, Tensor], bool] | None = None
    train_feed: Feed = field(init=False, repr=False)
    validation_feed: Feed = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_functions()
        self._check_recipe()
        pairs = self.loss is not None
        train = Feed("train", self.train, self.batch_size or _BATCH_SIZE, pairs, shuffled=True)
        validation = Feed("validation", self.validation, train.batch_size or _BATCH_SIZE, pairs, shuffled=False)
        object.__setattr__(self, "train_feed", train)
        object.__setattr__(self, "validation_feed", validation)

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """What the loss and the metric are called with."""
        return (model(batch[0]), batch[1]) if self.loss is not None else (model, batch)

    @property
    def loss_function(self) -> Callable[[Any, Any], Tensor]:
        function = self.batch_loss if self.loss is None else self.loss
        assert function is not None
        return function

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The parameters that decay, and those that `no_decay` exempts."""
        decayed: dict[str, Any] = {"params": []}
        exempt: dict[str, Any] = {"params": [], "weight_decay": 0.0}
        for name, weights in model.named_parameters():
            (exempt if self.no_decay and self.no_decay(name, weights) else decayed)["params"].append(weights)
        return [group for group in (decayed, exempt) if group["params"]]

    @property
    def recipe(self) -> str:
        settings = {name: getattr(self, name) for name in ("warmup", "decay", "autocast", "max_grad_norm")}
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value) or "a constant rate"

    def _check_functions(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TaskError("model must be a class or function that builds a model; each run needs a new one")
        if (self.loss is None) == (self.batch_loss is None):
            raise TaskError("give either loss(outputs, targets) or batch_loss(model, batch)")
        if isinstance(self.loss, type) or not (self.loss is None or callable(self.loss)):
            raise TaskError("loss must be a function of (outputs, targets), such as nn.CrossEntropyLoss()")
        for name, arguments in (("batch_loss", "model, batch"), ("no_decay", "name, parameter")):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TaskError(f"{name} must be a function of ({arguments})")
        if self.metric is not None and not isinstance(self.metric, Metric):
            raise TaskError('metric must be a Metric, such as Metric("accuracy", function)')

    def _check_recipe(self) -> None:
        for name in ("batch_size", "epochs", "steps"):
            if (number := getattr(self, name)) is not None and (not isinstance(number, int) or number < 1):
                raise TaskError(f"{name} must be a positive integer, not {number!r}")
        if self.epochs and self.steps:
            raise TaskError("give epochs or steps, not both")
        if self.batch_size and isinstance(self.train, DataLoader):
            raise TaskError("leave out batch_size: train is a DataLoader, which has its own")
        if not isinstance(self.warmup, int | float) or not 0 <= self.warmup < 1:
            raise TaskError(f"warmup must be a fraction of the run, from 0 to below 1, not {self.warmup!r}")
        if self.decay not in (None, *DECAYS):
            raise TaskError(f"decay must be {' or '.join(map(repr, DECAYS))}, not {self.decay!r}")
        if self.autocast not in (None, torch.bfloat16):
            raise TaskError(f"autocast must be torch.bfloat16, which needs no loss scaling, not {self.autocast!r}")
        if (limit := self.max_grad_norm) is not None and not (isinstance(limit, int | float) and limit > 0):
            raise TaskError(f"max_grad_norm must be a positive number, not {limit!r}")
