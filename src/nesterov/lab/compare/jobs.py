"""Runs that are still to be made."""

from dataclasses import dataclass
from typing import Literal

from nesterov.lab.compare.runs import Settings

Stage = Literal["tuning", "final", "short tuning", "short"]

# Final runs count their seeds from 1, so none of them was seen in tuning.
TUNING_SEED = 0


@dataclass(frozen=True)
class Job:
    """`index` identifies the run within its stage. `steps` replaces the experiment's budget."""

    label: str
    stage: Stage
    index: int | str
    seed: int
    settings: Settings
    steps: int | None = None

    def __str__(self) -> str:
        is_trial = self.stage.endswith("tuning")
        place = f"trial {int(self.index) + 1}" if is_trial else f"seed {self.seed}"
        return f"{self.label}, {place}" + (f", {self.steps} steps" if self.steps else "")


class Missing(Exception):
    """A result waits for these jobs."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
