"""Runs a test on each back end: the CPU kernel, the plain path, and the Triton kernels."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from nesterov import _fallbacks
from nesterov.torch._engine import backends
from nesterov.torch._engine.kernel_call import KernelCall


@dataclass
class Backend:
    path: str
    device: str

    def check(self, optimizer):
        assert {path.split(":")[0] for path in optimizer.paths().values()} == {self.path}


@contextmanager
def using(name, on_gpu=False):
    with pytest.MonkeyPatch.context() as patch:
        if name == "plain":
            patch.setattr(backends, "backend_of_type", lambda device: None)
        if name == "gpu" and not on_gpu:
            pytest.importorskip("triton")
            # The first-use check has tests of its own, and would triple the interpreter's time.
            interpreted = backends.gpu_backend(torch.device("cpu"))._replace(checks_first_use=False)
            patch.setattr(backends, "backend_of_type", lambda device: interpreted)
        patch.setattr(_fallbacks, "failed", set())
        yield Backend(name, "cuda" if on_gpu and name != "cpu" else "cpu")


def calls_of(optimizer):
    """The calls of the last step in which every parameter had a gradient."""
    _, planner = optimizer._engine._planning
    return planner.for_everyone.calls


def kernel_calls_of(optimizer):
    return [call for call in calls_of(optimizer) if isinstance(call, KernelCall)]
