"""The record of one training run, which is all that is stored and all that reports read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

# A loss within this share of the untrained model's has not moved.
_NO_CHANGE = 0.02


@dataclass(frozen=True)
class Criterion:
    """What runs are ranked by. A score is the loss if `metric_sign` is 0, or else the metric times that sign."""

    name: str = "validation loss"
    metric_sign: int = 0

    def signed(self, number: float) -> float:
        """Turns a loss or metric into a score, and back."""
        return number * (self.metric_sign or 1)


@dataclass(frozen=True)
class Settings:
    """A rate, and a number for each other range that is searched."""

    lr: float
    options: dict[str, float] = field(default_factory=dict)

    @property
    def searched(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in sorted(self.options.items()))

    def __str__(self) -> str:
        return f"lr {self.lr:g}" + (f", {self.searched}" if self.options else "")


@dataclass(frozen=True)
class Epoch:
    """Where a run stood when it was validated. `steps` and `seconds` count from the run's start."""

    steps: int
    seconds: float
    train_loss: float
    val_loss: float
    metric: float | None = None


@dataclass(frozen=True)
class Run:
    """One optimizer at one learning rate and seed. A diverged run keeps the epochs that it completed."""

    lr: float
    seed: int
    epochs: list[Epoch]
    diverged: bool
    machine: str
    outputs: list[Any] | None = None
    options: dict[str, float] = field(default_factory=dict)
    metric_sign: int = 0

    @property
    def settings(self) -> Settings:
        return Settings(self.lr, self.options)

    @property
    def ending(self) -> "Run":
        return replace(self, epochs=[] if self.diverged else self.epochs[-1:])

    @property
    def loss(self) -> float:
        """The final validation loss; infinite after divergence, so that such a run ranks last."""
        return math.inf if self.diverged else self.epochs[-1].val_loss

    @property
    def score(self) -> float:
        """What the run is ranked by, lower being better."""
        return math.inf if self.diverged else self.score_at(self.epochs[-1])

    def score_at(self, epoch: Epoch) -> float:
        return self.metric_sign * epoch.metric if self.metric_sign and epoch.metric is not None else epoch.val_loss

    def learned_from(self, untrained_loss: float) -> bool:
        if self.diverged:
            return False
        # An overconfident model can have a good metric and a bad validation loss.
        loss = min(self.loss, self.epochs[-1].train_loss) if self.metric_sign else self.loss
        return loss < untrained_loss - _NO_CHANGE * abs(untrained_loss)

    def did_harm(self, untrained_loss: float) -> bool:
        return self.loss > untrained_loss + _NO_CHANGE * abs(untrained_loss)


@dataclass(frozen=True)
class Record:
    """A contestant's finished runs: tuning trials by their number from 0, final runs by their seed.

    The short ones are those of a race against a baseline.
    """

    trials: dict[int, Run]
    finals: dict[int, Run]
    short_trials: dict[int, Run] = field(default_factory=dict)
    short_runs: dict[str, Run] = field(default_factory=dict)


def best_of(runs: Iterable[Run]) -> Run:
    """Of equal runs, as when all diverged, the one with the lowest rate."""
    return min(runs, key=lambda run: (run.score, run.loss, run.lr))
