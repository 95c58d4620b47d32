"""The step and the process around it: threads, forks, flags and imports."""

import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from runs import assert_identical, snapshot, train, weights

from nesterov.kernels import cpu
from nesterov.torch import NAdam, _backends


def python(script, cwd=None, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env={**os.environ, **environment}, cwd=cwd, capture_output=True, timeout=240)
    assert result.returncode == 0, result.stderr.decode()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_run():
    return snapshot(train(NAdam(weights([(100_000,), (7,)], torch.float32)), 5))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 is slow")
def test_idle_state_never_lingers_as_subnormals_and_the_flags_are_restored(threads):
    threads(2)
    weight = torch.zeros(70_000)
    weight.grad = torch.ones_like(weight)
    optimizer = NAdam([weight])
    for _ in range(1500):
        optimizer.step()
        weight.grad.zero_()
    assert (optimizer.state[weight]["exp_avg"].view(torch.int32) == 0).all()
    assert np.float32(1e-37) / np.float32(1000) > 0
    assert ((torch.full((200_000,), 1e-37) / 1000).view(torch.int32) != 0).all()  # on torch's other threads too


def test_two_optimizers_step_from_two_threads(threads):
    threads(2)
    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(lambda _: large_run(), range(4))), [large_run()] * 4)


def test_the_thread_count_is_torchs_and_stays_so(threads, monkeypatch):
    asked = []
    team = cpu.Team(lambda *call: (asked.append(call[2]), cpu.python_team.run(*call)))
    portable = _backends.Backend("cpu", lambda *sized: cpu.Batch(*sized, team, torch.get_num_threads))
    expected = large_run()
    monkeypatch.setattr(_backends, "_backend_of_type", lambda device: portable)
    for count in (1, 3):
        threads(count)
        assert_identical(large_run(), expected)
        assert torch.get_num_threads() == count
    assert asked == [3] * 5


def test_a_library_without_openmp_gets_pythons_threads():
    assert cpu.openmp_team("no such library") is cpu.python_team


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_may_use_parallel_numba_and_step_too():
    python("""
        import numba, numpy as np, torch
        from nesterov.torch import NAdam

        def stepped():
            weight, gradient = (torch.from_numpy(np.ones(200_000, np.float32)) for _ in range(2))
            weight.grad = gradient
            return weight, NAdam([weight])

        torch.set_num_threads(2)
        weight, optimizer = stepped()
        optimizer.step()

        @numba.njit(parallel=True)
        def total(n):
            result = 0
            for i in numba.prange(n):
                result += i
            return result

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                torch.set_num_threads(2)
                optimizer.step()
                return total(100), weight[-1].item()

        from torch.utils.data import DataLoader
        ((summed, in_child),) = DataLoader(Data(), num_workers=1, multiprocessing_context="fork", timeout=100)
        optimizer.step()
        assert summed == 4950 and in_child == weight[-1].item()
    """)


def test_a_step_writes_no_file_even_on_a_generic_processor(tmp_path):
    """So a read-only install works. Without F16C, float16 takes the plain path."""
    python(
        """
        import sys
        import nesterov, nesterov.rules, nesterov.schedules
        assert not {"torch", "jax", "keras", "numba"} & sys.modules.keys()

        import torch, nesterov.torch
        params = [torch.ones(5000, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = nesterov.torch.Adam(params, lr=0.5, state_dtype=torch.int8)

        def refuse_writes(event, arguments):
            assert event != "os.mkdir" and not (event == "open" and "w" in str(arguments[1])), arguments

        sys.addaudithook(refuse_writes)
        optimizer.step()
        assert all((param - 0.5).abs().max() < 0.01 for param in params)
        """,
        cwd=tmp_path,
        NUMBA_CPU_NAME="generic",
        PYTHONDONTWRITEBYTECODE="1",
    )
