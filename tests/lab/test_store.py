import math
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from nesterov.lab.compare.jobs import Job
from nesterov.lab.compare.manifest import Manifest
from nesterov.lab.compare.runs import Settings
from nesterov.lab.compare.store import Store

SETTINGS = {
    "task": "task",
    "the task's code": "b22ca92e8c5e",
    "the task's data": "cbb4dcd036d1",
    "batch size": 8,
    "epochs": 1,
    "trials": 3,
    "device": "cpu",
}


@pytest.fixture
def open_store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "study.db")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
    manifest = Manifest(SETTINGS, {"SGD": "nesterov.torch.SGD(lr=(0.0001, 10.0))"}, seeds=2)
    return lambda: Store(f"sqlite:///{tmp_path / 'study.db'}", "task", manifest)


def test_results_in_format_1_open(open_store):
    record = open_store().record("SGD")
    assert [run.lr for run in record.trials.values()] == [0.0001, 0.032, 10]
    assert [run.loss for run in record.trials.values()] == pytest.approx([4.876984, 1.569816, math.inf])
    assert record.finals[1].epochs[0].train_loss == pytest.approx(3.229641)


def test_a_job_is_claimed_while_it_runs_and_counts_once_if_run_twice(open_store):
    ours, theirs = open_store(), open_store()
    job = Job("SGD", "final", index=2, seed=2, settings=Settings(0.032))
    first, second, _ = ours.record("SGD").trials.values()

    def train():
        assert theirs.is_claimed(job)
        theirs.perform(job, lambda: second)
        return first

    assert not theirs.is_claimed(job)
    ours.perform(job, train)
    assert not theirs.is_claimed(job)
    assert ours.record("SGD").finals[2] == theirs.record("SGD").finals[2] == first
