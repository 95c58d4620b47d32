import json
import sys

import pytest
import torch

import nesterov.torch
from nesterov.lab.compare.command import PRESETS
from nesterov.lab.compare.lineup import parse_lineup
from nesterov.lab.errors import LabError

LION = """\
import torch

class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-4, b1=0.9, b2=0.99):
        super().__init__(params, {"lr": lr, "b1": b1, "b2": b2})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad(): loss = closure()
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].setdefault("m", torch.zeros_like(p))
                p -= group["lr"] * m.lerp(p.grad, 1 - group["b1"]).sign()
                m.lerp_(p.grad, 1 - group["b2"])
        return loss
"""
FROM_RULE = """\
import torch
from nesterov.rules import Moment, rule
from nesterov.torch import from_rule

@rule(m=Moment())
def lion(xp, weight, grad, state, t, *, lr=1e-4, b1=0.9, b2=0.99):
    direction = b1 * state.m + (1 - b1) * grad
    state.m = b2 * state.m + (1 - b2) * grad
    return lr * xp.sign(direction)

Lion = from_rule(lion)
"""
QUICK = ["--seeds", "1", "--epochs", "1"]


class Mine(torch.optim.SGD):
    pass


class Other(torch.optim.SGD):
    pass


@pytest.fixture
def compare(command, tmp_path, monkeypatch):
    """Runs the command as a new process would, with no memory of the user's module."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(path, optimizers, out="out", status=0):
        try:
            return command("compare", path, "--optimizers", optimizers, *QUICK, "--out", tmp_path / out, status=status)
        finally:
            sys.modules.pop("my_rules", None)

    return run


@pytest.mark.parametrize("source", [LION, FROM_RULE], ids=["written", "from_rule"])
@pytest.mark.parametrize("home", ["task", "imported", "dotted", "elsewhere"])
def test_a_class_competes_resumes_and_is_watched(compare, task_file, tmp_path, monkeypatch, home, source):
    folder = tmp_path / "library" if home == "elsewhere" else tmp_path
    folder.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(folder)
    typed, name = ("my_rules.Lion",) * 2 if home == "dotted" else ("LION", "Lion")

    def write(source):
        (folder / "my_rules.py").write_text(source)
        start = {"task": source, "dotted": "import torch\n"}.get(home, "import torch\nfrom my_rules import Lion\n")
        return task_file("import torch\n", start)

    entry = f"{typed}(b1=0.95, lr=0.01)"
    assert f"optimizer = {name}(model.parameters(), lr=0.01, b1=0.95)" in compare(write(source), entry)
    manifest = json.loads((tmp_path / "out/experiment.json").read_text())
    assert manifest["contestants"] == {f"{name}(b1=0.95, lr=0.01)": f"{name}(lr=0.01, b1=0.95)"}
    assert "1 of 1 runs are already stored" in compare(write(source), entry)
    assert "the task's code was edited" in compare(write(source.replace(".sign(", ".tanh(")), entry, status=1)


def test_a_class_from_a_new_module_can_join_stored_results(compare, task_file, tmp_path):
    (tmp_path / "my_rules.py").write_text(LION)
    compare(task_file(), "torch.optim.SGD(lr=0.01)")
    assert "1 of 2 runs are already" in compare(task_file(), "torch.optim.SGD(lr=0.01),my_rules.Lion(lr=0.01)")


def test_every_way_to_treat_the_closure_trains_alike(compare, task_file, tmp_path, read_rows):
    call = "with torch.enable_grad(): loss = closure()"
    sources = [
        LION,
        LION.replace(call, "loss = closure()"),
        LION.replace("return loss", ""),
        LION.replace(call, "loss = None"),
        LION.replace(call, "loss = None").replace(", closure=None", ""),
    ]
    classes = "".join(source.replace("Lion", f"Lion{number}") for number, source in enumerate(sources))
    compare(task_file("import torch\n", classes), ",".join(f"lion{number}(lr=0.01)" for number in range(len(sources))))
    rows = read_rows(tmp_path / "out/results.csv")
    assert (len(rows), len({(row["train_loss"], row["val_loss"]) for row in rows})) == (len(sources), 1)


def test_a_mistake_in_the_class_is_traced_to_its_line(compare, task_file, tmp_path):
    path = task_file("import torch\n", LION.replace(".sign()", ".sgin()"))
    assert compare(path, "lion", status=1).startswith(f"nesterov: {path}:13: Lion cannot train this model")
    (tmp_path / "my_rules.py").write_text("Lion = undefined")
    (line,) = compare(task_file(), "my_rules.Lion", status=1).splitlines()
    assert "cannot import the optimizer my_rules.Lion: NameError" in line


@pytest.mark.parametrize(
    ("text", "namespace", "optimizer"),
    [
        ("adam", {"Adam": torch.optim.Adam}, nesterov.torch.Adam),
        ("torchadam", {"TorchAdam": torch.optim.Adam}, torch.optim.Adam),
        ("nesterov.torch.Muon", {"Muon": Mine}, nesterov.torch.Muon),
        ("lion", {"Lion": Mine, "lion": print}, Mine),
        ("LION", {"Lion": Mine, "LION": Other}, Other),
    ],
)
def test_names_that_have_one_meaning(text, namespace, optimizer):
    (contestant,) = parse_lineup(text, PRESETS, namespace)
    assert contestant.optimizer is optimizer


@pytest.mark.parametrize(
    ("text", "namespace", "cause"),
    [
        ("muon", {"Muon": Mine}, "could be nesterov.torch.Muon or the task file's Muon"),
        ("adam", {"Adam": torch.optim.AdamW}, "could be nesterov.torch.Adam or the task file's Adam"),
        ("momentum", {"Momentum": Mine}, "or the task file's Momentum"),
        ("lion", {"Lion": Mine, "LION": Other}, "Lion or LION"),
        ("loin", {"Lion": Mine}, "one of .* lion, "),
    ],
)
def test_names_that_have_two_or_none(text, namespace, cause):
    with pytest.raises(LabError, match=cause):
        parse_lineup(text, PRESETS, namespace)
