"""Progress on standard error: a bar in a terminal, and everywhere a line for each finished run."""

import math
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from nesterov.lab.compare.jobs import Job
from nesterov.lab.compare.runs import Run


class RunProgress:
    def __init__(self, total: int, finished: int) -> None:
        self._total, self._finished = max(total, finished), finished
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
        # A race's total is an estimate.
        self._finished, self._total = finished, max(self._total, finished + 1)
        self._bar.update(self._task, description=str(job), completed=finished, total=self._total)

    def advance(self, fraction: float) -> None:
        self._bar.advance(self._task, fraction)

    def end(self, job: Job, run: Run) -> None:
        self._bar.update(self._task, completed=self._finished + 1)
        result = "diverged" if run.diverged else f"loss {run.loss:.4g}"
        if not run.diverged and (metric := run.epochs[-1].metric) is not None:
            result += f", metric {metric:.4g}"
        seconds = self._bar.tasks[0].time_remaining
        left = f", {timedelta(seconds=round(seconds))} left" if seconds else ""
        self._say(f"[{self._finished + 1}/{self._total}{left}] {job}, {run.settings}: {result}")

    def _say(self, line: str) -> None:
        self._bar.console.print(line, soft_wrap=True)
