"""Which compiled back end, if any, serves a device."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from nesterov import _fallbacks
from nesterov._torch_compat import library_path
from nesterov.kernels import cpu, gpu
from nesterov.kernels.batch import Batch
from nesterov.kernels.graph import Graph

_ELEMENTS_FOR_THREADS = 32768  # with less, threads cost more than they save


class Backend(NamedTuple):
    name: str
    batch: Callable[[Graph, Sequence[int], Sequence[int]], Batch]
    takes_float16: Callable[[], bool] = lambda: True
    checks_first_use: bool = False

    @property
    def title(self) -> str:
        return f"its {self.name} kernels"


_switched_off = False


def use_kernels(enabled: bool) -> None:
    """With False, every optimizer of this process takes the plain path from its next step on.

    Examples:
        >>> from nesterov.torch import SGD
        >>> use_kernels(False)
        >>> list(SGD([torch.zeros(1)]).paths().values())
        ['plain: use_kernels(False)']
        >>> use_kernels(True)
    """
    global _switched_off
    if not isinstance(enabled, bool):
        raise TypeError(f"use_kernels takes True or False, not {enabled!r}")
    _switched_off = not enabled


def epoch() -> tuple[bool, int]:
    """While this stays the same, so does each device's back end."""
    return _switched_off, len(_fallbacks.failed)


def backend_for(device: torch.device) -> Backend | None:
    backend = None if _switched_off else backend_of_type(device)
    return None if backend is None or backend.title in _fallbacks.failed else backend


def why_none(device: torch.device) -> str:
    return "use_kernels(False)" if _switched_off else f"no kernel for device {device.type}"


@cache
def backend_of_type(device: torch.device) -> Backend | None:
    if device.type == "cpu":
        return Backend("cpu", _cpu_batch, cpu.supports_float16)
    return gpu_backend(device) if device.type == "cuda" else None


def gpu_backend(device: torch.device) -> Backend:
    return Backend("gpu", partial(gpu.GpuBatch, device=device), checks_first_use=True)


@cache
def torch_team() -> cpu.Team:
    return cpu.openmp_team(library_path())


def threads_for(elements: int) -> int:
    """One thread or the whole team: for a part of it, OpenMP would end the other threads and start them again."""
    return torch.get_num_threads() if elements >= _ELEMENTS_FOR_THREADS else 1


def _cpu_batch(graph: Graph, lengths: Sequence[int], groups: Sequence[int]) -> Batch:
    return cpu.CpuBatch(graph, lengths, groups, torch_team().in_this_process(), threads_for(sum(lengths)))
