"""A graph's compiled passes, bound to tensors in this process's memory."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..graph import Graph, Pass, Reduction
from ..table import CHUNK, LENGTH, chunks_of
from .compiler import Kernel, compiled
from .loops import SHARE_CELLS, Job
from .scattered import PIECES_IN_CHUNK, Carried
from .threads import Team, run_on_python_threads

_REDUCERS = {"sum": np.add, "max": np.maximum}


class CpuBatch(Batch):
    _carried: Carried = ()

    def __init__(self, graph: Graph, lengths: Sequence[int], groups: Sequence[int], team: Team, threads: int) -> None:
        super().__init__(graph, lengths, groups)
        self.is_native, self._team = threads == 1 or bool(team.parallel), team
        self._kernels = {each: compiled(graph.operands, each, self._carried) for each in graph.all_passes}
        self._coefficients = np.empty(len(lengths) * max(k.row_length for k in self._kernels.values()), np.int64)
        self._job = array("q", bytes(8 * len(Job)))
        self._job[Job.TABLE], self._job[Job.COLUMNS] = _address(self.table.cells), len(lengths)
        self._job[Job.COEFFICIENTS] = _address(self._coefficients)
        self._job[Job.PARALLEL], self._job[Job.THREAD_NUMBER] = team
        self._share_out(*_divided(self.table.lengths, threads))
        self._launchers = {each: self._launcher(kernel) for each, kernel in self._kernels.items()}

    def _share_out(self, chunks: NDArray[np.int64], shares: NDArray[np.int64]) -> None:
        self._chunks, self._shares = chunks, shares.copy()  # it has the cursors
        self._job[Job.CHUNKS], self._job[Job.SHARES] = _address(self._chunks), _address(self._shares)
        self._job[Job.THREADS] = len(shares)

    def _launcher(self, kernel: Kernel) -> Callable[[], object]:
        job, threads = self._job.buffer_info()[0], len(self._shares)
        if threads == 1 or self._team.parallel:
            return partial(kernel.run, job)
        return partial(_run_from_python, kernel, job, threads)

    def launcher(self, one_pass: Pass) -> Callable[[], object]:
        return self._launchers[one_pass]

    def _zeros(self, count: int) -> tuple[Any, int]:
        return (zeros := np.zeros(count)), _address(zeros)

    def _finish(self, reduction: Reduction) -> Any:
        parts, total = self.scratch[reduction.parts], self.scratch[reduction.total]
        with np.errstate(all="ignore"):
            return _REDUCERS[reduction.op].reduceat(parts, chunks_of(self.table.lengths).firsts, out=total)


class ScatteredBatch(CpuBatch):
    """For one tensor and one pass, over pieces that differ from step to step. `scattered` describes them."""

    def __init__(
        self, graph: Graph, lengths: Sequence[int], groups: Sequence[int], carried: Carried, team: Team
    ) -> None:
        self._carried = carried
        super().__init__(graph, [0], groups, team, threads=1)
        self.is_native, self._write_count = bool(team.parallel), self.table.writer(LENGTH.name)
        self._shared_out: tuple[Any, Any] = None, None  # the chunks and threads, and the launcher for them

    def launcher_for(self, pieces: int, count: int, threads: int) -> Callable[[], object]:
        """The caller keeps the memory at `pieces` alive."""
        self._write_count(count)
        self._job[Job.PIECES] = pieces
        if (division := (-(-count // PIECES_IN_CHUNK), threads)) != self._shared_out[0]:
            self._shared_out = None, None
            self._share_out(*_evenly_divided(*division))
            self._shared_out = division, self._launcher(*self._kernels.values())
        return self._shared_out[1]  # type: ignore[no-any-return]


def _address(numbers: NDArray[Any]) -> int:
    return int(numbers.ctypes.data)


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
    return places[np.argsort(owners, kind="stable")], _shares(np.bincount(owners, minlength=threads))


@lru_cache(16)
def _evenly_divided(count: int, threads: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    chunks = np.stack([np.zeros(count, np.int64), np.arange(count) * PIECES_IN_CHUNK], axis=1)
    return chunks, _shares(np.diff(np.arange(threads + 1) * count // threads))


def _shares(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    shares = np.zeros((len(counts), SHARE_CELLS), np.int64)
    shares[:, 2] = np.cumsum(counts)
    shares[:, 1] = shares[:, 2] - counts
    return shares
