"""Measures what `nesterov compare` adds to a bare training loop.

Run it with: python benchmarks/harness.py examples/digits.py examples/language_model.py
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from nesterov.lab.compare.budget import Budget
from nesterov.lab.compare.experiment import Experiment
from nesterov.lab.compare.lineup import parse_lineup
from nesterov.lab.compare.rehearsal import Rehearsal
from nesterov.lab.compare.runs import Run, Settings
from nesterov.lab.compare.sources import Sources
from nesterov.lab.compare.task_file import open_task
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.task import Task
from nesterov.torch import NAdam

LR = 0.002


def bare_loop(task: Task, epochs: int) -> float:
    """What a user would write to get the same curves; returns the final validation loss."""
    torch.manual_seed(1)
    model = task.model()
    optimizer = NAdam(model.parameters(), lr=LR)
    shuffler = torch.Generator().manual_seed(1)
    inputs, targets = task.train
    for _ in range(epochs):
        model.train()
        train_loss = 0.0
        for batch in torch.randperm(len(inputs), generator=shuffler).split(task.train_feed.batch_size):
            optimizer.zero_grad()
            loss = task.loss(model(inputs[batch]), targets[batch])
            loss.backward()
            optimizer.step()
            train_loss += loss.item()
        model.eval()
        with torch.no_grad():
            batches = zip(*(part.split(task.train_feed.batch_size) for part in task.validation), strict=True)
            val_loss = sum(task.loss(model(x), y).item() * len(x) for x, y in batches)
    return val_loss / len(task.validation[0])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class TimedTrainer(Trainer):
    """Adds up the time spent in training, which leaves the rest of an experiment to be counted."""

    spent: ClassVar[list[float]] = []

    def train(self, *arguments: Any, **keywords: Any) -> Run:
        start = time.perf_counter()
        run = super().train(*arguments, **keywords)
        self.spent.append(time.perf_counter() - start)
        return run


def bookkeeping_seconds(task: Task) -> float:
    """All but training in a comparison of the default size, for each run. Their length plays no part."""
    one_batch = tuple(part[: task.train_feed.batch_size] for part in task.train)
    trainer = TimedTrainer(replace(task, train=one_batch, validation=one_batch), Budget(5), torch.device("cpu"))
    experiment = Experiment(
        "task", lambda: Sources(""), trainer, parse_lineup("adam,nadam,sgd", {}), trials=12, seeds=3
    )
    for contestant in experiment.lineup:
        Rehearsal(trainer).warm_up(contestant)
    trainer.spent.clear()
    with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
        total = seconds(partial(experiment.conduct, Path(out), outputs=[]))
    return (total - sum(trainer.spent)) / len(trainer.spent)


def measure(task: Task, epochs: int, rounds: int) -> str:
    trainer = Trainer(task, Budget(epochs), torch.device("cpu"))
    lineup = parse_lineup(f"nadam(lr={LR})", {})
    bare = partial(bare_loop, task, epochs)
    harnessed = partial(trainer.train, lineup[0], Settings(LR), seed=1, advance=lambda fraction: None)
    torch.testing.assert_close(harnessed().loss, bare(), msg="the two loops must do the same work")

    pairs = [(seconds(bare), seconds(harnessed)) for _ in range(rounds)]
    run = statistics.median(bare for bare, _ in pairs)
    loop = statistics.median(harnessed / bare for bare, harnessed in pairs) - 1
    bookkeeping = bookkeeping_seconds(task)
    return (
        f"bare run {run:.3f} s; the trainer {loop:+.1%}; "
        f"storage and progress {1000 * bookkeeping:.0f} ms a run; together {loop + bookkeeping / run:+.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", type=Path, nargs="+", help="task files whose data are pairs of tensors, at a constant rate"
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    for path in arguments.tasks:
        with open_task(path) as (task, _):
            print(f"{path}: {measure(task, arguments.epochs, arguments.rounds)}")


if __name__ == "__main__":
    main()
