"""A graph's kernels, bound to the addresses of many tensors. NumPy's front end and torch's both bind through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .graph import GRAD_FACTOR, Graph, Pass, Reduction
from .nodes import Operand
from .table import Table, chunks_of


class Batch(ABC):
    """Fill `table`, then run passes as often as its addresses stay valid.

    `scratch` has the memory that the passes hand on to each other, as the back end's own arrays.
    """

    is_native = False
    """Whether a launch is a single call into machine code, which no signal can interrupt."""

    def __init__(self, graph: Graph, lengths: Sequence[int], groups: Sequence[int]) -> None:
        self.table = Table(graph.operands, lengths, groups)
        self.scratch: dict[Operand, Any] = {}
        for reduction in (reduction for each in graph.all_passes for reduction in each.reductions):
            chunks = chunks_of(self.table.lengths)
            self._set_aside(reduction.parts, len(chunks.places), chunks.firsts.tolist())
            self._set_aside(reduction.total, len(lengths), range(len(lengths)))
        if GRAD_FACTOR in graph.operands:
            self._set_aside(GRAD_FACTOR, 1, [0] * len(lengths))

    def _set_aside(self, operand: Operand, count: int, firsts: Iterable[int]) -> None:
        self.scratch[operand], address = self._zeros(count)
        self.table[operand.name] = [address + 8 * first for first in firsts]

    def run(self, one_pass: Pass) -> list[Any]:
        """Returns each reduction's totals. Later passes read those arrays, so a caller may add other shards' in."""
        self.launcher(one_pass)()
        return [*map(self._finish, one_pass.reductions)]

    @abstractmethod
    def launcher(self, one_pass: Pass) -> Callable[[], object]: ...

    @abstractmethod
    def _zeros(self, count: int) -> tuple[Any, int]:
        """A float64 array and its address."""

    @abstractmethod
    def _finish(self, reduction: Reduction) -> Any: ...


def overlapping(starts: Sequence[int], ends: Sequence[int], written: Sequence[bool]) -> list[int]:
    """The places of the byte ranges that threads could race on: those that touch, if one of them is written."""
    order = np.argsort(starts, kind="stable")
    begins, reach = np.asarray(starts)[order], np.maximum.accumulate(np.asarray(ends)[order])
    touches = begins[1:] < reach[:-1]
    if not touches.any():
        return []
    clusters = np.concatenate([[0], np.cumsum(~touches)])
    contested = (np.bincount(clusters) > 1) & (np.bincount(clusters, np.asarray(written)[order]) > 0)
    return order[contested[clusters]].tolist()  # type: ignore[no-any-return]
