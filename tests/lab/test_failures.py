"""Full disks, absurd numbers and uneven data end in one line of message, and lose nothing."""

from contextlib import ExitStack, contextmanager

import pytest

from nesterov.lab.compare.trainer import Trainer
from nesterov.lab.errors import LabError
from nesterov.lab.output import replacing

resource = pytest.importorskip("resource")

QUICK = ["--optimizers", "torch.optim.SGD(lr=0.01)", "--seeds", "2", "--epochs", "1"]


@contextmanager
def room_for(size):
    """Writing past `size` bytes of any file fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_that_does_not_fit_leaves_the_old_one(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("old")
    with pytest.raises(LabError, match=r"cannot write .*results\.csv"), room_for(10), replacing(path) as draft:
        draft.write_text("new" * 10)
    assert contents(tmp_path) == {"results.csv": b"old"}


@pytest.mark.parametrize(("size", "file"), [(0, "experiment.json"), (5000, "report.html")])
def test_a_full_disk_spoils_no_result(command, task_file, tmp_path, size, file):
    out = tmp_path / "out"
    arguments = ["compare", task_file(), *QUICK, "--out", out, "--storage", "sqlite:///:memory:"]
    command(*arguments)
    before = contents(out)
    with room_for(size):
        printed = command(*arguments, status=1)
    assert printed.splitlines()[-1].startswith(f"nesterov: cannot write {out / file}: ")
    assert contents(out).keys() == before.keys()
    assert contents(out)[file] == before[file]


def test_a_full_disk_spoils_no_picture(command, tmp_path):
    (tmp_path / "paths.png").write_text("old")
    with room_for(1000):
        printed = command("paths", "--out", tmp_path, status=1)
    assert printed.startswith(f"nesterov: cannot write {tmp_path / 'paths.png'}: ")
    assert contents(tmp_path) == {"paths.png": b"old"}


@pytest.mark.parametrize("size", [0, 20_000, 60_000])
def test_a_database_that_could_not_be_made_is_finished_later(command, task_file, tmp_path, size):
    arguments = ["compare", task_file(), *QUICK, "--out", tmp_path / "out"]
    with room_for(size):
        (line,) = command(*arguments, status=1).splitlines()
    assert line.startswith("nesterov: cannot open the storage: ")
    assert "optimizer = " in command(*arguments)


def test_a_database_that_fills_in_mid_run_is_resumed(command, task_file, tmp_path, monkeypatch):
    arguments = ["compare", task_file(), *QUICK, "--out", tmp_path / "out"]
    train = Trainer.train

    def fill_in_second_run(*arguments, seed, **keywords):
        if seed == 2:
            trouble.enter_context(room_for(0))
        return train(*arguments, seed=seed, **keywords)

    with monkeypatch.context() as patch, ExitStack() as trouble:
        patch.setattr(Trainer, "train", fill_in_second_run)
        printed = command(*arguments, status=1)
    assert printed.splitlines()[-1] == "nesterov: cannot use the storage: disk I/O error"
    assert "1 of 2 runs are already stored" in command(*arguments)


def test_an_emptied_manifest_is_restored_from_the_storage(command, task_file, tmp_path):
    arguments = ["compare", task_file(), *QUICK, "--out", tmp_path]
    command(*arguments)
    manifest = (tmp_path / "experiment.json").read_text()
    (tmp_path / "experiment.json").write_text("")
    assert "epochs was 1, now 2" in command(*arguments, "--epochs", 2, status=1)
    assert "2 of 2 runs are already stored" in command(*arguments)
    assert (tmp_path / "experiment.json").read_text() == manifest


@pytest.mark.parametrize("lr", ["1e300", "1e-320", "1e999", "(1e-300, 1e300)", "(1, 1e39)", "9" * 400, "True"])
def test_an_absurd_rate_gets_one_line(command, task_file, tmp_path, lr):
    printed = command("compare", task_file(), "--optimizers", f"adam(lr={lr})", "--out", tmp_path / "out", status=1)
    (line,) = printed.splitlines()
    assert line.startswith("nesterov: lr must ")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scale", ["1e-320", "1e300", "-1e307", "1e307"])
def test_extreme_rates_and_losses_are_reported(command, task_file, tmp_path, scale):
    path = task_file("nn.MSELoss()", f"lambda a, b: (a - b).double().sigmoid().mean() * {scale}")
    optimizers = "torch.optim.Rprop(lr=(1e-30, 1e30)),torch.optim.SGD(lr=1e-30)"
    printed = command("compare", path, "--optimizers", optimizers, "--trials", 3, "--epochs", 1, "--out", tmp_path)
    assert "Results are in" in printed


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("x[i, : 3 if i == 5 else 4], y[i]", "item 0 is ([4], [1]) and item 5 is ([3], [1])"),
        ("x[i, : 3 if i >= 8 else 4], y[i]", "item 0 is ([4], [1]) and item 8 is ([3], [1])"),
        ("x[i], None if i == 41 else y[i]", "item 40 is ([4], [1]) and item 41 is ([4], NoneType)"),
    ],
)
def test_items_that_differ_in_shape_get_one_line(command, task_file, tmp_path, item, cause):
    dataset = f"class Uneven(torch.utils.data.TensorDataset):\n    def __getitem__(self, i): return {item}\n"
    path = task_file(
        "task = Task(model=model, train=(x[:64], y[:64])", f"{dataset}task = Task(model=model, train=Uneven(x)"
    )
    (line,) = command("compare", path, *QUICK, "--out", tmp_path / "out", status=1).splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()
