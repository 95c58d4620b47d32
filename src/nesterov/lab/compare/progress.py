"""Progress on standard error: a bar in a terminal, and everywhere a line for each finished run."""

import math
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from nesterov.lab.compare.runs import Run
from nesterov.lab.compare.store import Job


class RunProgress:
    def __init__(self, total: int, finished: int) -> None:
        self._total, self._finished = total, finished
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True, markup=False, highlight=False),
            # Drawing competes with training for the interpreter.
            refresh_per_second=1,
            speed_estimate_period=math.inf,
            transient=True,
        )
        self._task = self._bar.add_task("", total=total, completed=finished)

    def __enter__(self) -> Self:
        if self._finished:
            self._say(f"Resuming: {self._finished} of {self._total} runs are already stored.")
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def begin(self, job: Job, finished: int) -> None:
        self._finished = finished
        self._bar.update(self._task, description=_describe(job), completed=finished)

    def advance(self, fraction: float) -> None:
        self._bar.advance(self._task, fraction)

    def end(self, job: Job, run: Run) -> None:
        self._bar.update(self._task, completed=self._finished + 1)
        result = "diverged" if run.diverged else f"loss {run.loss:.4g}"
        seconds = self._bar.tasks[0].time_remaining
        left = f", {timedelta(seconds=round(seconds))} left" if seconds else ""
        self._say(f"[{self._finished + 1}/{self._total}{left}] {_describe(job)}, lr {run.lr:g}: {result}")

    def _say(self, line: str) -> None:
        self._bar.console.print(line, soft_wrap=True)


def _describe(job: Job) -> str:
    return f"{job.label}, trial {job.index + 1}" if job.stage == "tuning" else f"{job.label}, seed {job.seed}"
