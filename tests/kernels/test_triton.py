"""What can be shown of the GPU kernels without a GPU, beyond the shared tests that the interpreter runs."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from runs import assert_matches, params_of, train, weights
from table import CASES, EACH_CLASS, MODES, over

from nesterov import _fallbacks
from nesterov.kernels.gpu import compiler, expressions, source
from nesterov.torch import SGD, NAdam
from nesterov.torch._engine import backends, first_use

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module", params=[80, 90])
def cubins(request):
    script = Path(__file__).with_name("compile_for_gpus.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, str(request.param)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.xdist_group("cubins")
def test_kernels_spill_nothing(cubins):
    assert {cubin["spilt bytes"] for cubin in cubins.values()} == {0}


@pytest.mark.xdist_group("cubins")
def test_kernels_leave_room_for_other_warps(cubins):
    # Each release of Triton assigns registers differently.
    wide, narrow = {"3.6": (0.5, 0.1875), "3.7": (0.5, 0.25)}.get(triton.__version__[:3], (0.375, 0.125))
    assert min(cubins[name]["occupancy"] for name in ("float32", "bfloat16", "float16", "norm")) >= wide
    assert min(cubins[name]["occupancy"] for name in ("8-bit", "corrected")) >= narrow


@pytest.mark.xdist_group("cubins")
def test_every_byte_of_an_aligned_tile_moves_in_16_byte_accesses(cubins):
    bytes_read_and_written_per_element = {name: cubin["wide bytes"] for name, cubin in cubins.items()}
    assert bytes_read_and_written_per_element == {
        "float64": [32, 24],
        "float32": [16, 12],
        "bfloat16": [8, 6],
        "float16": [12, 10],
        "8-bit": [10, 6],
        "corrected": [11, 9],
        "norm": [2, 0],
    }


@pytest.fixture
def device(request, monkeypatch):
    """A device whose Triton kernels are checked at first use, as users' are."""
    monkeypatch.setattr(_fallbacks, "failed", set())
    if not request.config.getoption("--gpu"):
        interpreted = backends.gpu_backend(torch.device("cpu"))
        monkeypatch.setattr(backends, "backend_of_type", lambda _: interpreted)
    yield "cuda" if request.config.getoption("--gpu") else "cpu"
    compiler.compiled.cache_clear()
    first_use.check.cache_clear()


def passes_first_use(optimizer):
    stream = torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.filterwarnings("ignore", ".* encountered in ")  # the interpreter's NumPy, on masked lanes
        train(optimizer, 1)
    return set(optimizer.paths().values()) == {"gpu"} and torch.equal(stream, torch.get_rng_state())


@over(CASES)
def test_right_kernels_pass_the_first_use_check(case, device):
    assert passes_first_use(case.ours(weights([(3,)], torch.float32, device)))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_mode_passes_the_first_use_check(mode, device):
    params = weights([(4100,)], device=device)
    assert passes_first_use(mode.build(EACH_CLASS[3], params, ema_decay=0.9, max_grad_norm=1.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_tensor_as_the_rate_passes_the_first_use_check(dtype, device):
    assert passes_first_use(NAdam(weights(device=device), lr=torch.tensor(0.01, dtype=dtype, device=device)))


def test_gradients_at_any_address_of_a_bucket_are_read_rightly(device):
    shapes = [(3,), (5000,), (2,), (9001,)]
    ours, theirs = NAdam(weights(shapes, torch.float32, device)), torch.optim.NAdam(weights(shapes, torch.float32))
    bucket = torch.randn(14006, generator=torch.Generator().manual_seed(0))
    for optimizer, grads in ((ours, bucket.to(device)), (theirs, bucket)):
        for param, grad in zip(params_of(optimizer), grads.split([size for (size,) in shapes]), strict=True):
            param.grad = grad
        optimizer.step()
    assert set(ours.paths().values()) == {"gpu"}
    assert_matches(ours, theirs)


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        (lambda patch: patch.setitem(expressions.OPERATIONS, "mul", "{0} * {1} * 1.01"), "differs from the plain path"),
        (lambda patch: patch.setattr(source, "MODULE", "import no_such_triton"), "No module named"),
    ],
    ids=["wrong", "missing"],
)
def test_a_wrong_or_missing_kernel_costs_one_warning_and_no_accuracy(sabotage, reason, device, monkeypatch):
    compiler.compiled.cache_clear()
    first_use.check.cache_clear()
    sabotage(monkeypatch)
    options = {"momentum": 0.9, "dampening": 0.5}
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        first, second = train(SGD(weights(device=device), **options), 3), train(NAdam(weights(device=device)), 3)
    assert len(caught) == 1
    assert_matches(first, train(torch.optim.SGD(weights(), **options), 3))
    assert_matches(second, train(torch.optim.NAdam(weights()), 3))
    assert second.paths()[params_of(second)[0]].startswith("plain")
