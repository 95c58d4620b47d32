"""Runs one native function on several threads at once."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, NamedTuple

_IMPORTING_PROCESS = os.getpid()
_SOFT_PAUSE = 1


class Team(NamedTuple):
    run: Callable[[Any, int, int], None]  # (function, argument, threads)
    thread_number: int = 0  # the address of a function that tells a thread which one it is


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because a fork leaves the parent's threads behind."""
    return ThreadPoolExecutor(os.cpu_count(), "nesterov")


def _run_on_pool(function: Any, argument: int, threads: int) -> None:
    helpers = [_pool(os.getpid()).submit(function, argument) for _ in range(threads - 1)]
    try:
        function(argument)
    finally:  # even on Ctrl-C, the memory must outlive the helpers
        wait([helper for helper in helpers if not helper.cancel()])


python_team = Team(_run_on_pool)


@cache
def openmp_team(library: str) -> Team:
    """The OpenMP threads that a loaded library already uses, or Python's if it exposes none.

    torch's threads spin between operations. A second pool would have to fight them for the cores.
    """
    try:
        runtime = ctypes.CDLL(library)
        parallel, thread_number = runtime.GOMP_parallel, runtime.omp_get_thread_num
    except (OSError, AttributeError):
        return python_team
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    if hasattr(os, "register_at_fork") and hasattr(runtime, "omp_pause_resource_all"):
        # A forked child, such as a DataLoader's worker, would otherwise hang in its first parallel Numba loop.
        os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(_SOFT_PAUSE))

    def run(function: Any, argument: int, threads: int) -> None:
        if os.getpid() == _IMPORTING_PROCESS:
            parallel(function, argument, threads, 0)
        else:  # forked, perhaps before the pause above was in place
            _run_on_pool(function, argument, threads)

    return Team(run, ctypes.cast(thread_number, ctypes.c_void_p).value or 0)
