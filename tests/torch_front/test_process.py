"""The step and the process around it: threads, forks, flags and imports."""

import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import assert_identical, snapshot, train, weights

from nesterov.kernels import cpu
from nesterov.torch import NAdam
from nesterov.torch._engine import backends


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
    expected, asked, run = large_run(), [], cpu.batch.run_on_python_threads
    monkeypatch.setattr(backends, "torch_team", lambda: cpu.PYTHON_TEAM)
    monkeypatch.setattr(cpu.batch, "run_on_python_threads", lambda *call: (asked.append(call[2]), run(*call)))
    for count in (1, 3):
        threads(count)
        assert_identical(large_run(), expected)
        assert torch.get_num_threads() == count
    assert asked == [3] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch's runtime need not have GNU's entry points")
def test_steps_run_on_torchs_own_team_and_start_no_thread():
    python("""
        import os, torch
        from nesterov.torch import NAdam
        from nesterov.torch._engine.backends import torch_team

        assert torch_team().parallel and torch_team().thread_number
        torch.set_num_threads(8)
        weight = torch.zeros(40_000)
        weight.grad, optimizer, large = torch.ones_like(weight), NAdam([weight]), torch.ones(10**6)
        large.sin()
        before = set(os.listdir("/proc/self/task"))
        for _ in range(20):
            optimizer.step()
            large.sin()
        assert set(os.listdir("/proc/self/task")) == before
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_preloaded_openmp_runtime_is_the_one_used(tmp_path):
    """A copy of torch's own runtime under another name stands in for Intel's."""
    maps = Path("/proc/self/maps").read_text().split()
    original = Path(next(word for word in maps if "libgomp" in word and "torch" in word))
    (other := tmp_path / "other.so").write_bytes(original.read_bytes().replace(b"libgomp", b"libGOMP"))
    python(
        f"""
        import ctypes
        from nesterov.torch._engine.backends import torch_team

        assert torch_team().parallel == ctypes.cast(ctypes.CDLL("{other}").GOMP_parallel, ctypes.c_void_p).value
        """,
        LD_PRELOAD=str(other),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_forked_while_another_thread_compiles_and_steps_can_do_both():
    python("""
        import os, signal, threading, time
        import numpy as np
        from nesterov.numpy import NAdam

        shared = NAdam(weight := np.ones(500_000))

        def busy():
            for variant in ("torch", "keras", "optax", "paper", "algoperf"):
                for dtype in ("float16", "float32"):
                    NAdam(np.ones(3, dtype), variant=variant).step(np.ones(3))
                    [shared.step(weight) for _ in range(5)]

        (thread := threading.Thread(target=busy)).start()
        children = []
        while thread.is_alive() and len(children) < 12:
            if not (child := os.fork()):
                signal.alarm(60)
                shared.step(weight)
                NAdam(own := np.zeros(1), lr=1, maximize=True, variant="algoperf").step(np.ones(1))
                os._exit(int(abs(own[0] - 1.9) > 1e-6))
            children.append(child)
            time.sleep(0.03)
        assert children and all(os.waitpid(child, 0)[1] == 0 for child in children)
    """)


def test_another_thread_may_drop_the_gradients_during_a_step():
    python("""
        import threading, torch
        from nesterov.torch import SGD

        weight = torch.zeros(10_000_000)
        optimizer = SGD([weight], lr=1.0)
        for delay in range(12):
            weight.grad = torch.ones_like(weight)
            (timer := threading.Timer(delay / 4000, optimizer.zero_grad)).start()
            optimizer.step()
            timer.join()
        assert weight.min() == weight.max() < 0
    """)


def test_a_library_without_openmp_gets_pythons_threads():
    assert cpu.openmp_team("no such library") is cpu.PYTHON_TEAM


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
        assert not {"torch", "jax", "keras", "llvmlite"} & sys.modules.keys()

        import torch, nesterov.torch
        from nesterov.kernels.cpu import compiler

        generic = compiler.this_processor()._replace(name="generic", features="")
        compiler.this_processor = lambda: generic
        params = [torch.ones(5000, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = nesterov.torch.Adam(params, lr=0.5, state_dtype=torch.int8)

        def refuse_writes(event, arguments):
            assert event != "os.mkdir" and not (event == "open" and "w" in str(arguments[1])), arguments

        sys.addaudithook(refuse_writes)
        optimizer.step()
        assert all((param - 0.5).abs().max() < 0.01 for param in params)
        half = "plain: no kernel for torch.float16 here" if generic.triple.startswith("x86") else "cpu"
        assert [*optimizer.paths().values()] == ["cpu", "cpu", half] and "numba" not in sys.modules
        """,
        cwd=tmp_path,
        PYTHONDONTWRITEBYTECODE="1",
    )
