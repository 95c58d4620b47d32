"""The table through which one kernel call reaches any number of tensors."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import PRESENT, Graph, Scope

CHUNK = 8192
"""Elements in one unit of work. It does not depend on the thread count, so neither do sums."""


class Table:
    """One row of 8-byte cells for each operand, a last row of sizes, and one column for each tensor.

    A cell holds an address, or for `Scope.NUMBER` the value itself. The caller vouches for the addresses.
    """

    def __init__(self, graph: Graph, sizes: Sequence[int]) -> None:
        self.columns, self.version = len(sizes), 0
        self.cells = np.zeros((len(graph.operands) + 1, len(sizes)), np.int64)
        self.cells[-1] = sizes
        self._rows = {
            operand.name: (row.data.cast("B"), "d" if operand.scope == Scope.NUMBER else "q")
            for operand, row in zip(graph.operands, self.cells, strict=False)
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
        memory, code = self._rows[name]
        self.version += 1
        # After a backward pass NumPy's code is out of the cache, and then costs several times as much as this.
        if isinstance(values, list):
            struct.pack_into(f"{self.columns}{code}", memory, 0, *values)
        elif isinstance(values, np.ndarray):
            np.frombuffer(memory, code)[:] = values
        else:
            memory[:] = struct.pack(code, values) * self.columns
