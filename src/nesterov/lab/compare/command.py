"""`nesterov compare`: optimizers against each other on the user's own task."""

import argparse
from functools import partial
from pathlib import Path

from nesterov.lab.compare import report
from nesterov.lab.compare.experiment import Experiment
from nesterov.lab.compare.lineup import Preset, parse_lineup
from nesterov.lab.compare.sources import read_sources
from nesterov.lab.compare.task_file import open_task
from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.devices import usable_device

PRESETS = {"momentum": Preset("Momentum", "SGD", {"momentum": 0.9})}


def run(arguments: argparse.Namespace) -> None:
    device = usable_device(arguments.device)
    name = arguments.task.stem
    out = arguments.out or Path("results", name)
    started_in, task_file = Path.cwd(), arguments.task.resolve()
    with open_task(arguments.task) as (task, namespace):
        out = out if Path.cwd() == started_in else started_in / out  # the task may change directory
        lineup = parse_lineup(arguments.optimizers, PRESETS, namespace)
        sources = partial(read_sources, task_file, [contestant.optimizer for contestant in lineup])
        trainer = Trainer(task, arguments.epochs, device)
        experiment = Experiment(name, sources, trainer, lineup, arguments.trials, arguments.seeds)
        standings = experiment.conduct(out, report.FILES, arguments.storage)
    report.Report(experiment, standings, arguments.target).publish(out)
