"""Which compiled back end, if any, serves a device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch

from nesterov.kernels import cpu, gpu
from nesterov.kernels.graph import Graph
from nesterov.kernels.table import Table


class Batch(Protocol):
    table: Table

    def run(self) -> None: ...


class Backend(NamedTuple):
    name: str
    batch: Callable[[Graph, Sequence[int]], Batch]
    takes_float16: bool = True
    checks_first_use: bool = False


_failed: set[str] = set()


def backend_for(device: torch.device) -> Backend | None:
    backend = _backend_of_type(device)
    return None if backend is None or backend.name in _failed else backend


@cache
def _backend_of_type(device: torch.device) -> Backend | None:
    if device.type == "cpu":
        team = cpu.openmp_team(torch._C.__file__)
        return Backend("cpu", partial(cpu.Batch, team=team, threads=torch.get_num_threads), cpu.supports_float16())
    return gpu_backend(device) if device.type == "cuda" else None


def gpu_backend(device: torch.device) -> Backend:
    return Backend("gpu", partial(gpu.Batch, device=device), checks_first_use=True)


def give_up(backend: Backend, reason: str) -> None:
    """Send all that this back end would have taken to the plain path from now on."""
    _failed.add(backend.name)
    warnings.warn(
        f"nesterov cannot use its {backend.name} kernels, so steps run as slower tensor operations: {reason}",
        RuntimeWarning,
        stacklevel=2,
    )


def counter_device(device: torch.device) -> torch.device:
    """A kernel advances counters where it runs. The plain path is quickest with them on the host."""
    return device if backend_for(device) else torch.device("cpu")
