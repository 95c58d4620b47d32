"""One compiled kernel, bound to the sizes of the tensors that it will update."""

from collections.abc import Callable, Sequence

import numpy as np

from ..graph import Graph
from ..table import CHUNK, Table
from .compiler import compile_graph
from .loops import SHARE_CELLS, Job
from .threads import Team

_ELEMENTS_PER_THREAD = 16384  # with less, a thread costs more than it saves


class Batch:
    """Fill `table`, then call `run` as often as its addresses stay valid."""

    def __init__(self, graph: Graph, sizes: Sequence[int], team: Team, threads: Callable[[], int]) -> None:
        self.table = Table(graph, sizes)
        self._kernel, self._team, self._allowed_threads = compile_graph(graph), team, threads
        self._useful_threads = max(1, sum(sizes) // _ELEMENTS_PER_THREAD)
        self._coefficients = np.zeros((len(sizes), 1 + len(graph.coefficients)), np.int64)
        self._job = np.zeros(len(Job), np.int64)
        self._job[Job.TABLE], self._job[Job.COLUMNS] = self.table.cells.ctypes.data, len(sizes)
        self._job[Job.COEFFICIENTS] = self._coefficients.ctypes.data
        self._job[Job.THREAD_NUMBER] = team.thread_number
        self._job_address = self._job.ctypes.data
        self._threads = 0

    def run(self) -> None:
        threads = min(self._allowed_threads(), self._useful_threads)
        if threads != self._threads:
            self._divide(threads)
        self._kernel.prepare(self._job_address)
        if threads == 1:
            self._kernel.work(self._job_address)
        else:
            self._team.run(self._kernel.work, self._job_address, threads)

    def _divide(self, threads: int) -> None:
        """Split large tensors evenly, as the host's own operations do, and deal small ones out whole."""
        columns, starts = self.table.chunks.T
        sizes = self.table.cells[-1]
        small = np.where(sizes < 2 * threads * CHUNK, sizes, 0)
        small_position = (np.cumsum(small) - small / 2) / max(1, small.sum())
        position = np.where(small[columns] > 0, small_position[columns], starts / sizes[columns])
        owners = (position * threads).astype(np.int64)
        self._chunks = self.table.chunks[np.argsort(owners, kind="stable")]

        counts = np.bincount(owners, minlength=threads)
        self._shares = np.zeros((threads, SHARE_CELLS), np.int64)
        self._shares[:, 2] = np.cumsum(counts)
        self._shares[:, 1] = self._shares[:, 2] - counts
        self._job[Job.CHUNKS], self._job[Job.SHARES] = self._chunks.ctypes.data, self._shares.ctypes.data
        self._job[Job.SHARE_COUNT] = self._threads = threads
