"""A graph's compiled passes, bound to tensors in this process's memory."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..graph import Graph, Pass, Reduction
from ..table import CHUNK, chunks_of
from .compiler import Kernel, compiled
from .loops import SHARE_CELLS, Job
from .threads import Team, run_on_python_threads

_REDUCERS = {"sum": np.add, "max": np.maximum}


class CpuBatch(Batch):
    def __init__(self, graph: Graph, lengths: Sequence[int], groups: Sequence[int], team: Team, threads: int) -> None:
        super().__init__(graph, lengths, groups)
        self.is_native = threads == 1 or bool(team.parallel)
        self._chunks, shares = _divided(self.table.lengths, threads)
        self._shares = shares.copy()  # it has the cursors
        kernels = {each: compiled(graph.operands, each) for each in graph.all_passes}
        self._coefficients = np.empty(len(lengths) * max(kernel.row_length for kernel in kernels.values()), np.int64)
        fields = {
            **{Job.COLUMNS: len(lengths), Job.THREADS: threads, Job.TICKET: 0},
            **{Job.TABLE: _address(self.table.cells), Job.COEFFICIENTS: _address(self._coefficients)},
            **{Job.CHUNKS: _address(self._chunks), Job.SHARES: _address(self._shares)},
            **{Job.PARALLEL: team.parallel, Job.THREAD_NUMBER: team.thread_number},
        }
        self._job = np.array([fields[field] for field in Job], np.int64)
        job = _address(self._job)
        self._launchers = {
            each: partial(kernel.run, job) if self.is_native else partial(_run_from_python, kernel, job, threads)
            for each, kernel in kernels.items()
        }

    def launcher(self, one_pass: Pass) -> Callable[[], object]:
        return self._launchers[one_pass]

    def _zeros(self, count: int) -> tuple[Any, int]:
        return (array := np.zeros(count)), _address(array)

    def _finish(self, reduction: Reduction) -> Any:
        parts, total = self.scratch[reduction.parts], self.scratch[reduction.total]
        with np.errstate(all="ignore"):
            return _REDUCERS[reduction.op].reduceat(parts, chunks_of(self.table.lengths).firsts, out=total)


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _run_from_python(kernel: Kernel, job: int, threads: int) -> None:
    kernel.prepare(job)
    run_on_python_threads(kernel.work, job, threads)


@lru_cache(64)
def _divided(lengths: tuple[int, ...], threads: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Split large tensors evenly, as the host's own operations do, and deal small ones out whole.

    Returns the chunks in order of their owners, and each thread's share of them.
    """
    places, sizes = chunks_of(lengths).places, np.array(lengths, np.int64)
    columns, starts = places.T
    small = np.where(sizes < 2 * threads * CHUNK, sizes, 0)
    small_position = (np.cumsum(small) - small / 2) / max(1, small.sum())
    position = np.where(small[columns] > 0, small_position[columns], starts / np.maximum(1, sizes[columns]))
    owners = (position * threads).astype(np.int64)

    counts = np.bincount(owners, minlength=threads)
    shares = np.zeros((threads, SHARE_CELLS), np.int64)
    shares[:, 2] = np.cumsum(counts)
    shares[:, 1] = shares[:, 2] - counts
    return places[np.argsort(owners, kind="stable")], shares
