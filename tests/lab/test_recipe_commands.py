import re

import pytest

from nesterov.lab.compare.trainer import Trainer

RECIPE = """batch_size=8, steps=16, warmup=0.1, decay="linear",
    metric=__import__("nesterov.lab.task").lab.task.Metric("<i>$error$", lambda a, b: (a - b).abs().mean()),
"""
SLOW, FAST = "torch.optim.SGD(lr=0.01)", "torch.optim.SGD(lr=(0.01, 0.1))"


def test_a_race_is_reported_and_resumed(command, task_file, tmp_path, read_rows, monkeypatch):
    path, stuck = task_file("batch_size=8", RECIPE), "torch.optim.SGD(lr=1e-09)"
    arguments = ["compare", path, "--baseline", SLOW, "--optimizers", f"{FAST},{stuck}", "--trials", 3, "--seeds", 2]
    printed = command(*arguments, "--out", tmp_path / "whole")
    assert re.search(rf"{re.escape(FAST)} reached the final validation loss of .* in 0\.\d\d of the time", printed)
    assert re.search(r"> 32 +2 of 2 missed", printed)
    ends = {(row["optimizer"], row["seed"]): row for row in read_rows(tmp_path / "whole/results.csv")}
    for seed in "12":
        assert int(ends[FAST, seed]["steps"]) < int(ends[SLOW, seed]["steps"]) == 16
        assert float(ends[FAST, seed]["val_loss"]) <= float(ends[SLOW, seed]["val_loss"])
    assert (tmp_path / "whole/loss_against_time.png").read_bytes().startswith(b"\x89PNG")

    train, calls = Trainer.train, []

    def interrupted(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return train(*arguments, **keywords)

    monkeypatch.setattr(Trainer, "train", interrupted)
    command(*arguments, "--out", tmp_path / "broken", status=130)
    command(*arguments, "--out", tmp_path / "broken")
    assert len(calls) == len(re.findall(r"^\[\d+/", printed, re.MULTILINE)) + 1
    assert read_rows(tmp_path / "broken/budgets.csv") == read_rows(tmp_path / "whole/budgets.csv")


def test_a_metric_ranks_and_a_searched_number_reaches_the_code(command, task_file, tmp_path, read_rows, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    searched = "torch.optim.SGD(lr=0.05, weight_decay=(0.000123456789, 0.5))"
    arguments = ["compare", task_file("batch_size=8", RECIPE), "--optimizers", searched, "--trials", 3, "--seeds", 1]
    printed = command(*arguments, "--out", tmp_path)
    # The task calls a higher error better, so the loss would have chosen another trial.
    best = max(read_rows(tmp_path / "tuning.csv"), key=lambda row: float(row["metric"]))
    assert f"optimizer = torch.optim.SGD(model.parameters(), lr=0.05, {best['options']})" in printed
    assert "0.000123456789," in printed.partition("Optimizer")[2].partition("Results are those")[0]
    assert "<i>" not in (tmp_path / "report.html").read_text("utf-8")
    assert "the ranking was" in command(*arguments, "--rank-by", "loss", "--out", tmp_path, status=1)
    assert "steps was 16, now 5" in command(*arguments, "--steps", 5, "--out", tmp_path, status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rank-by", "metric"], "needs a task that has a metric"),
        (["--baseline", "adam,sgd"], "takes one optimizer"),
        (["--optimizers", "adam(weight_decay=(-1, 1))"], "cannot train this model"),
    ],
)
def test_a_bad_request_gets_one_line(command, task_file, tmp_path, arguments, cause):
    (line,) = command("compare", task_file(), *arguments, "--out", tmp_path / "out", status=1).splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_a_baseline_that_diverges_is_no_target(command, task_file, tmp_path):
    arguments = ["--baseline", "torch.optim.SGD(lr=1e30)", "--optimizers", SLOW, "--out", tmp_path]
    assert "no result to reach" in command("compare", task_file(), *arguments, status=1)
