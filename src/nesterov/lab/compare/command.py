"""`nesterov compare`: optimizers against each other on the user's own task."""

import argparse
from functools import partial
from pathlib import Path

from nesterov.lab.compare import race_report, report
from nesterov.lab.compare.budget import DEFAULT_EPOCHS, Budget
from nesterov.lab.compare.experiment import Experiment
from nesterov.lab.compare.lineup import Preset, parse_lineup
from nesterov.lab.compare.sources import read_sources
from nesterov.lab.compare.task_file import open_task
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.devices import usable_device
from nesterov.lab.errors import LabError
from nesterov.lab.task import Task

PRESETS = {"momentum": Preset("Momentum", "SGD", {"momentum": 0.9})}


def run(arguments: argparse.Namespace) -> None:
    device = usable_device(arguments.device)
    name = arguments.task.stem
    out = arguments.out or Path("results", name)
    started_in, task_file = Path.cwd(), arguments.task.resolve()
    with open_task(arguments.task) as (task, namespace):
        out = out if Path.cwd() == started_in else started_in / out  # the task may change directory
        lineup = parse_lineup(arguments.optimizers, PRESETS, namespace)
        baseline = None
        if arguments.baseline is not None:
            first, *others = parse_lineup(arguments.baseline, PRESETS, namespace)
            if others:
                raise LabError("--baseline takes one optimizer")
            baseline, lineup = first.label, [first, *(each for each in lineup if each.label != first.label)]
        sources = partial(read_sources, task_file, [contestant.optimizer for contestant in lineup])
        trainer = Trainer(task, _budget(arguments, task), device, ranks_by_metric=_ranks_by_metric(arguments, task))
        experiment = Experiment(name, sources, trainer, lineup, arguments.trials, arguments.seeds, baseline)
        files = report.FILES + race_report.FILES if baseline else report.FILES
        standings = experiment.conduct(out, files, arguments.storage)
    if baseline:
        race_report.RaceReport(experiment, standings).publish(out)
    else:
        report.EqualBudgetReport(experiment, standings, arguments.target).publish(out)


def _budget(arguments: argparse.Namespace, task: Task) -> Budget:
    given = arguments if arguments.epochs or arguments.steps else task
    return Budget(given.steps, "steps") if given.steps else Budget(given.epochs or DEFAULT_EPOCHS)


def _ranks_by_metric(arguments: argparse.Namespace, task: Task) -> bool:
    if arguments.rank_by == "metric" and not task.metric:
        raise LabError("--rank-by metric needs a task that has a metric")
    return bool(arguments.rank_by == "metric" if arguments.rank_by else arguments.baseline is None)
