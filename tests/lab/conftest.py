import csv

import pytest
import torch

from nesterov.lab.cli import main

REGRESSION = """\
import torch
from torch import nn
from nesterov.lab.task import Task

x = torch.randn(96, 4)
y = x.sum(1, keepdim=True)

def model():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))

task = Task(model=model, train=(x[:64], y[:64]), validation=(x[64:], y[64:]), loss=nn.MSELoss(), batch_size=8)
"""


@pytest.fixture(autouse=True)
def one_thread():
    """These models are too small to share among threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def task_file(tmp_path):
    """Writes a small regression task, with one piece of its text replaced."""

    def write(old="", new="", name="task.py"):
        assert old in REGRESSION
        path = tmp_path / name
        path.write_text(REGRESSION.replace(old, new), encoding="utf-8")
        return path

    return write


@pytest.fixture
def command(capsys):
    """Runs `nesterov ...`, checks its exit status and returns all that it printed."""

    def run(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return run


@pytest.fixture
def read_rows():
    """Reads a CSV file of results without its seconds, the one column that differs between repeats."""

    def read(path):
        with path.open(newline="", encoding="utf-8") as file:
            return [{key: row[key] for key in row if key != "seconds"} for row in csv.DictReader(file)]

    return read
