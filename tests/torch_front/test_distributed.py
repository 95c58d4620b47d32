"""DDP, ZeroRedundancyOptimizer, FSDP2 and distributed checkpoints, on two real processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import two_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_front import distributed_checks as checks

from nesterov.torch import NAdam

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return two_ranks.launch(checks.__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", checks.CHECKS)
def test_on_two_processes(check, folder):
    two_ranks.assert_passed(check, folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_two_processes_resumes_on_one(folder):
    model, expected = checks.network(), checks.unsharded(4, **checks.OPTIONS)[0]
    optimizer = NAdam(model.parameters(), **checks.OPTIONS)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "checkpoint_reshards" / "stock")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    checks.fit(model, optimizer, [3], split=False)
    torch.testing.assert_close(checks.whole(model), checks.whole(expected))


def test_the_torchrun_example_trains_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # two processes cannot share one GPU
    example = Path(__file__).parents[2] / "examples" / "fsdp.py"

    def run(processes):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        result = subprocess.run(
            [*launcher, f"--nproc-per-node={processes}", example, tmp_path / "run"], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return [float(line.split()[3]) for line in result.stdout.splitlines() if line.startswith("step")]

    first, second = run(2), run(1)
    assert second[0] < first[0] / 2
