import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest

from nesterov.lab.compare.trainer import Trainer

ROOT = Path(__file__).parents[2]
SETTINGS = [
    "--optimizers",
    "torch.optim.SGD,torch.optim.Adam",
    "--trials",
    "4",
    "--seeds",
    "2",
    "--epochs",
    "2",
]
QUICK = ["--optimizers", "sgd(lr=0.01),adam(lr=0.01)", "--seeds", "2", "--epochs", "1"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_whole_comparison(command, task_file, tmp_path, read_rows):
    printed = command("compare", task_file(), *SETTINGS, "--out", tmp_path)
    trials, finals = read_rows(tmp_path / "tuning.csv"), read_rows(tmp_path / "results.csv")
    assert {row["seed"] for row in trials} == {"0"}
    assert any(row["val_loss"] == "nan" for row in trials), "SGD should diverge at its highest rate"
    for label in ("torch.optim.SGD", "torch.optim.Adam"):
        own = [row for row in trials if row["optimizer"] == label]
        assert len({row["lr"] for row in own}) == 4
        finished = [row for row in own if row["epoch"] == "2" and row["val_loss"] != "nan"]
        best = min(finished, key=lambda row: float(row["val_loss"]))["lr"]
        runs = [(row["seed"], row["lr"], row["epoch"]) for row in finals if row["optimizer"] == label]
        assert runs == [(seed, best, epoch) for seed in "12" for epoch in "12"]

    assert re.search(r"\[12/12\] torch.optim.Adam, seed 2", printed)
    page = Page(tmp_path / "report.html")
    assert re.search(r"optimizer = torch\.optim\.\w+\(model\.parameters\(\), lr=.*\)", printed)[0] in page.text
    assert [link.split(";")[0] for link in page.links] == [
        "data:,",
        "data:image/svg+xml",
        "data:image/svg+xml",
    ]


def test_interruptions_and_kills_lose_nothing_and_change_nothing(command, task_file, tmp_path, read_rows, monkeypatch):
    arguments = ["compare", task_file(), *SETTINGS, "--out"]
    command(*arguments, tmp_path / "unbroken")
    train, calls = Trainer.train, []

    def interrupted_twice(*arguments, **keywords):
        calls.append(None)
        if len(calls) in (3, 9):
            raise KeyboardInterrupt
        return train(*arguments, **keywords)

    monkeypatch.setattr(Trainer, "train", interrupted_twice)
    assert "the same command resumes" in command(*arguments, tmp_path / "broken", status=130)
    assert "2 of 12 runs are already stored" in command(*arguments, tmp_path / "broken", status=130)
    # A killed process leaves its trial marked as running.
    with closing(sqlite3.connect(tmp_path / "broken/study.db")) as database, database:
        assert database.execute("UPDATE trials SET state = 'RUNNING' WHERE state = 'FAIL'").rowcount == 2
    command(*arguments, tmp_path / "broken")
    assert len(calls) == 12 + 2
    for name in ("results.csv", "tuning.csv"):
        assert read_rows(tmp_path / "broken" / name) == read_rows(tmp_path / "unbroken" / name)


def test_two_workers_share_a_storage(command, task_file, tmp_path, read_rows):
    arguments = ["compare", task_file(), *SETTINGS]
    shared = [*arguments, "--storage", f"sqlite:///{tmp_path / 'shared.db'}"]
    workers = [
        subprocess.Popen([sys.executable, "-m", "nesterov.lab", *shared, "--out", tmp_path / name]) for name in "ab"
    ]
    assert [worker.wait() for worker in workers] == [0, 0]
    command(*arguments, "--out", tmp_path / "alone")
    for name in "ab":
        assert read_rows(tmp_path / name / "tuning.csv") == read_rows(tmp_path / "alone/tuning.csv")
        assert not (tmp_path / name / "study.db").exists()
    assert "epochs was 2, now 3" in command(*shared, "--epochs", 3, "--out", tmp_path / "c", status=1)


def test_results_of_different_experiments_never_mix(command, task_file, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "scale.txt").write_text("1")
    scaled = "y = x.sum", f"y = int(open({str(tmp_path / 'scale.txt')!r}).read()) * x.sum"
    arguments = ["compare", task_file(*scaled), *QUICK, "--out", out]
    command(*arguments)
    before = contents(out)

    assert "epochs was 1, now 2" in command(*arguments, "--epochs", 2, status=1)
    assert "trials was 12, now 5" in command(*arguments, "--trials", 5, status=1)
    assert "seeds was 2, now 1" in command(*arguments, "--seeds", 1, status=1)
    assert "now left out" in command(*arguments, "--optimizers", "sgd(lr=0.01)", status=1)
    (tmp_path / "scale.txt").write_text("2")
    assert "the task's data was" in command(*arguments, status=1)
    task_file("nn.MSELoss", "nn.L1Loss")
    assert "the task's code was" in command(*arguments, status=1)
    assert contents(out) == before


def test_seeds_and_optimizers_can_be_added(command, task_file, tmp_path, read_rows):
    arguments = ["compare", task_file(), *QUICK, "--out", tmp_path]
    command(*arguments)
    before = read_rows(tmp_path / "results.csv")
    printed = command(*arguments, "--seeds", 3, "--optimizers", f"nadam(lr=0.01),{QUICK[1]}")
    assert "4 of 9 runs are already stored" in printed
    assert all(row in read_rows(tmp_path / "results.csv") for row in before)


def test_files_that_are_not_ours_are_left_alone(command, task_file, tmp_path):
    (tmp_path / "results.csv").write_text("precious")
    arguments = ["compare", task_file(), *QUICK, "--out", tmp_path]
    before = contents(tmp_path)
    assert "results.csv exists" in command(*arguments, status=1)
    assert contents(tmp_path) == before
    (tmp_path / "experiment.json").write_text("[]")
    assert "damaged or is not one of ours" in command(*arguments, status=1)
    (tmp_path / "experiment.json").write_text(json.dumps({"format": 99}))
    assert "later release" in command(*arguments, status=1)


def test_a_report_survives_total_divergence_and_keeps_text_as_text(command, task_file, tmp_path):
    name = "a&amp;b"
    optimizers = "sgd(lr=(1e20, 1e30)),torch.optim.SGD(lr=1e30, foreach='<script>$_$[/b]')"
    printed = command(
        "compare", task_file(name=f"{name}.py"), "--optimizers", optimizers, "--trials", 3, "--out", tmp_path
    )
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert f"Optimizers on {name}" in page.text
    for text in ("No winner", "3 of 3 diverged", "diverged at every rate", "<script>$_$[/b]"):
        assert text in printed
        assert text in page.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--optimizers", "adam(bogus=1)"], "Adam(bogus=1) cannot train this model"),
        (["--optimizers", "nadam(variant=papr)"], "papr"),
        (["--device", "abacus"], "cannot use device 'abacus'"),
        (["--storage", "nonsense"], "cannot open the storage"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(command, task_file, tmp_path, arguments, cause):
    assert cause in command("compare", task_file(), *QUICK, *arguments, "--out", tmp_path / "out", status=1)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("example", "loss_to_beat"), [("digits", 1.0), ("language_model", 3.0)])
def test_the_examples_learn(command, tmp_path, read_rows, example, loss_to_beat):
    task = ROOT / "examples" / f"{example}.py"
    command("compare", task, "--optimizers", "nadam(lr=0.01)", "--epochs", 1, "--seeds", 1, "--out", tmp_path)
    (row,) = read_rows(tmp_path / "results.csv")
    assert float(row["val_loss"]) < loss_to_beat


def test_runs_do_not_continue_one_another_through_pretrained_weights(command, task_file, tmp_path, read_rows):
    pretrained = "W = nn.Linear(4, 1).state_dict()\n\ndef model():\n    m = nn.Linear(4, 1)\n"
    path = task_file("def model():\n", pretrained + "    m.load_state_dict(W, assign=True)\n    return m\n")
    twins = "sgd(lr=0.05),sgd(lr=0.05, foreach=True)"
    command("compare", path, "--optimizers", twins, "--seeds", "1", "--epochs", "1", "--out", tmp_path)
    first, second = read_rows(tmp_path / "results.csv")
    assert first["val_loss"] == second["val_loss"]


def test_an_edited_optimizer_of_ones_own_is_not_resumed(command, task_file, tmp_path):
    arguments = ["compare", task_file(), "--optimizers", "mine.Mine(lr=0.01)", *QUICK[2:], "--out", tmp_path / "out"]
    for base, status in (("SGD", 0), ("Adamax", 1)):
        (tmp_path / "mine.py").write_text(f"import torch\nclass Mine(torch.optim.{base}): pass")
        printed = command(*arguments, status=status)
        del sys.modules["mine"]
    assert "the task's code was" in printed


def test_a_model_that_a_configuration_file_changed_is_not_resumed(command, task_file, tmp_path):
    path = task_file(
        "nn.Linear(4, 8), nn.Linear(8,", "nn.Linear(4, n := len(open(__file__ + '.n').read())), nn.Linear(n,"
    )
    for width, status in ((3, 0), (5, 1)):
        Path(f"{path}.n").write_text("x" * width)
        printed = command("compare", path, *QUICK, "--out", tmp_path / "out", status=status)
    assert "the model's shapes was" in printed


def test_a_task_that_failed_in_its_first_run_can_be_mended_in_place(command, task_file, tmp_path):
    failing = task_file(
        "nn.MSELoss(), batch_size=8", "lambda a, b: (a - b).view(10 if a.requires_grad else -1).norm(), batch_size=10"
    )
    command("compare", failing, *QUICK, "--out", tmp_path / "out", status=1)
    assert "optimizer = " in command("compare", task_file(), *QUICK, "--out", tmp_path / "out")


def test_a_task_runs_as_a_script_would(command, task_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    task_file(
        "import torch\n", "import argparse, os, torch; argparse.ArgumentParser().parse_args(); os.chdir('elsewhere')\n"
    )
    command("compare", "task.py", *QUICK, "--out", "out")
    assert (tmp_path / "out" / "results.csv").exists()
    assert ":1: SystemExit" in command("compare", task_file("import torch\n", "raise SystemExit\n"), status=1)


def test_validation_uses_the_average_when_there_is_one(command, task_file, tmp_path, read_rows):
    pair = "adam(lr=0.01),adam(lr=0.01, ema_decay=0.9)"
    command("compare", task_file(), "--optimizers", pair, "--seeds", "1", "--epochs", "1", "--out", tmp_path)
    first, second = read_rows(tmp_path / "results.csv")
    assert first["train_loss"] == second["train_loss"]
    assert first["val_loss"] != second["val_loss"]


def test_the_search_leaves_a_default_range_but_not_a_given_one(command, task_file, tmp_path, read_rows):
    path = task_file("nn.MSELoss()", "lambda a, b: 1e-4 * (a - b).square().mean()")
    optimizers = "torch.optim.SGD,torch.optim.SGD(lr=(1e-4, 10))"
    printed = command("compare", path, *QUICK, "--optimizers", optimizers, "--trials", 6, "--out", tmp_path)
    default, _, given, _ = (float(row["lr"]) for row in read_rows(tmp_path / "results.csv"))
    assert (default, given) == (1000, 10)
    assert printed.count("at the edge of its range") == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nn.Linear(4, 8),", "nn.Linear(4, 8), nn.Dropout(SETTING),"),
        ("nn.MSELoss()", "nn.HuberLoss(delta=SETTING)"),
    ],
)
def test_a_setting_from_outside_the_code_is_not_resumed(command, task_file, tmp_path, monkeypatch, old, new):
    path = task_file(old, new.replace("SETTING", "float(__import__('os').environ['SETTING'])"))
    for setting, status in (("0.1", 0), ("0.1", 0), ("0.2", 1)):
        monkeypatch.setenv("SETTING", setting)
        printed = command("compare", path, *QUICK, "--out", tmp_path / "out", status=status)
    assert "first batch gave loss" in printed


def test_a_model_with_unseeded_noise_is_resumed(command, task_file, tmp_path):
    path = task_file(
        "nn.MSELoss()", "lambda a, b: (a - b).norm() * __import__('random').SystemRandom().uniform(1, 1e3)"
    )
    command("compare", path, *QUICK, "--out", tmp_path)
    assert "4 of 4 runs are already stored" in command("compare", path, *QUICK, "--out", tmp_path)


def test_one_changed_item_of_a_long_dataset_is_not_resumed(command, task_file, tmp_path, monkeypatch):
    changed = "y.repeat(8, 1).index_fill(0, torch.tensor(100), int(__import__('os').environ['TARGET']))"
    path = task_file("(x[64:], y[64:])", f"torch.utils.data.TensorDataset(x.repeat(8, 1), {changed})")
    for target, status in (("0", 0), ("1", 1)):
        monkeypatch.setenv("TARGET", target)
        printed = command("compare", path, *QUICK, "--out", tmp_path / "out", status=status)
    assert "the task's data was" in printed


def test_a_manifest_without_the_finer_records_resumes_and_still_guards(command, task_file, tmp_path):
    arguments = ["compare", task_file(), *QUICK, "--out", tmp_path]
    command(*arguments)
    manifest = json.loads((tmp_path / "experiment.json").read_text())
    del manifest["sources"], manifest["first_batch"], manifest["settings"]["all of the task's data"]
    (tmp_path / "experiment.json").write_text(json.dumps(manifest))
    task_file("import torch\n", "import torch  # edited\n")
    assert "the task's code was" in command(*arguments, status=1)
    task_file()
    assert "4 of 4 runs are already stored" in command(*arguments)


def test_a_folder_in_format_1_is_resumed(command, task_file, tmp_path, read_rows):
    with closing(sqlite3.connect(tmp_path / "study.db")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
    settings = ["--optimizers", "sgd", "--trials", 3, "--epochs", 1, "--seeds", 2]
    assert "4 of 5 runs are already stored" in command("compare", task_file(), *settings, "--out", tmp_path)
    assert [row["lr"] for row in read_rows(tmp_path / "results.csv")] == ["0.032"] * 2
