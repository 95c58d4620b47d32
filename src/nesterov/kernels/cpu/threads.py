"""The threads that run a kernel: an OpenMP team that the host already has, or Python's."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import NamedTuple

_IMPORTING_PROCESS = os.getpid()
_SOFT_PAUSE = 1


class Team(NamedTuple):
    """The addresses of an OpenMP runtime's functions, or zeros."""

    parallel: int = 0
    thread_number: int = 0

    def in_this_process(self) -> "Team":
        """A fork leaves the parent's threads behind, and OpenMP would wait for them."""
        return self if os.getpid() == _IMPORTING_PROCESS else PYTHON_TEAM


PYTHON_TEAM = Team()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "nesterov")


def run_on_python_threads(function: Callable[[int], None], argument: int, threads: int) -> None:
    helpers = [_pool(os.getpid()).submit(function, argument) for _ in range(threads - 1)]
    try:
        function(argument)
    finally:  # whatever happens, the memory must outlive the helpers
        wait([helper for helper in helpers if not helper.cancel()])


@cache
def openmp_team(library: str) -> Team:
    """The OpenMP threads that a loaded library already uses, or Python's if it exposes none.

    torch's threads spin between operations. A second pool would have to fight them for the cores.
    """
    try:
        # As for the library itself, a runtime that was preloaded comes before the one that it was linked with.
        scopes = [ctypes.CDLL(None)] if os.name == "posix" else []
        runtime = next(scope for scope in [*scopes, ctypes.CDLL(library)] if hasattr(scope, "GOMP_parallel"))
    except (OSError, StopIteration):
        return PYTHON_TEAM
    if hasattr(os, "register_at_fork") and hasattr(runtime, "omp_pause_resource_all"):
        # A forked child, such as a DataLoader's worker, would otherwise hang in its first parallel Numba loop.
        os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(_SOFT_PAUSE))
    functions = runtime.GOMP_parallel, runtime.omp_get_thread_num
    return Team(*[ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions])
