"""The record of one training run, which is all that is stored and all that reports read."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Epoch:
    """Where a run stood at the end of an epoch. `steps` and `seconds` count from the run's start."""

    steps: int
    seconds: float
    train_loss: float
    val_loss: float


@dataclass(frozen=True)
class Run:
    """One optimizer at one learning rate and seed. A diverged run keeps the epochs that it completed."""

    lr: float
    seed: int
    epochs: list[Epoch]
    diverged: bool
    machine: str
    outputs: list[Any] | None = None

    @property
    def loss(self) -> float:
        """The final validation loss; infinite after divergence, so that such a run ranks last."""
        return math.inf if self.diverged else self.epochs[-1].val_loss


@dataclass(frozen=True)
class Record:
    """A contestant's finished runs: tuning trials by their number from 0, final runs by their seed."""

    trials: dict[int, Run]
    finals: dict[int, Run]

    @property
    def best_trial(self) -> Run:
        """Of equal trials, as when all diverged, the one with the lowest rate."""
        return min(self.trials.values(), key=lambda run: (run.loss, run.lr))
