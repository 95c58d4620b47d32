"""The table through which one kernel call reaches any number of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph import PRESENT, Graph, Scope

CHUNK = 8192
"""Elements in one unit of work. It does not depend on the thread count, so neither do sums."""


class Table:
    """One row of 8-byte cells for each operand, a last row of sizes, and one column for each tensor.

    A cell holds an address, or for `Scope.NUMBER` the value itself. The caller vouches for the addresses.
    """

    def __init__(self, graph: Graph, sizes: Sequence[int]) -> None:
        self.cells = np.zeros((len(graph.operands) + 1, len(sizes)), np.int64)
        self.cells[-1] = sizes
        numbers = self.cells.view(np.float64)
        self._rows: dict[str, NDArray[Any]] = {
            operand.name: numbers[row] if operand.scope == Scope.NUMBER else self.cells[row]
            for row, operand in enumerate(graph.operands)
        }
        self[PRESENT.name] = 1

        counts = -(-self.cells[-1] // CHUNK)
        self.first_chunks = np.cumsum(counts) - counts
        columns = np.repeat(np.arange(len(sizes)), counts)
        starts = (np.arange(len(columns)) - self.first_chunks[columns]) * CHUNK
        self.chunks = np.stack([columns, starts], axis=1).astype(np.int64)
        """The column and the first element of every chunk."""

    def __setitem__(self, name: str, values: Any) -> None:
        """Set one operand: for each tensor, or to one value for all."""
        self._rows[name][:] = values
