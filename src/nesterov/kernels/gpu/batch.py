"""A graph's Triton kernels, bound to tensors on one device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..graph import Graph, Pass, Reduction
from ..table import chunks_of
from .compiler import OPTIONS, Kernels, compiled
from .source import PREPARE_LANES


class GpuBatch(Batch):
    """Nothing here waits for the device. On the device "cpu" this needs Triton's interpreter."""

    def __init__(self, graph: Graph, lengths: Sequence[int], groups: Sequence[int], device: torch.device) -> None:
        self._device = device
        super().__init__(graph, lengths, groups)
        self._kernels = {each: compiled(graph.operands, each) for each in graph.all_passes}
        chunks = chunks_of(self.table.lengths)
        self._chunks, self._chunk_counts = self._sent(chunks.places), self._sent(chunks.counts)
        self._cells = torch.empty(len(self.table.cells), dtype=torch.int64, device=device)
        row_length = max(kernels.row_length for kernels in self._kernels.values())
        self._coefficients, _ = self._zeros(len(lengths) * row_length)
        self._uploaded = b""
        self._spare: Tensor | None = None
        self._read_by_graphs: list[Tensor] = []

    def _pinned(self, array: Any) -> Tensor:
        tensor = torch.from_numpy(np.array(array))
        return tensor.pin_memory() if self._device.type == "cuda" else tensor

    def _sent(self, array: Any) -> Tensor:
        return self._pinned(array).to(self._device, non_blocking=True)

    def _zeros(self, count: int) -> tuple[Any, int]:
        return (array := torch.zeros(count, dtype=torch.float64, device=self._device)), array.data_ptr()

    def _finish(self, reduction: Reduction) -> Any:
        # Unlike atomic additions, this has one order. `unsafe` leaves out a check that would wait.
        totals = torch.segment_reduce(
            self.scratch[reduction.parts], reduction.op, lengths=self._chunk_counts, unsafe=True
        )
        return self.scratch[reduction.total].copy_(totals)

    def launcher(self, one_pass: Pass) -> Callable[[], object]:
        return partial(self._launch, self._kernels[one_pass], is_first=one_pass is next(iter(self._kernels)))

    def _launch(self, kernels: Kernels, is_first: bool) -> None:
        columns, tables = self.table.columns, (self._cells, self._coefficients)
        with torch.cuda.device_of(self._cells):  # Triton launches on that device's current stream
            if is_first:  # the passes of one step share their table
                self._upload()
            kernels.prepare[(-(-columns // PREPARE_LANES),)](*tables, columns, num_warps=1, **OPTIONS)
            kernels.work[(len(self._chunks),)](*tables, self._chunks, columns, num_warps=kernels.warps, **OPTIONS)

    def _upload(self) -> None:
        """Send the table from a copy of its own, since the host runs ahead and will edit it for later steps.

        torch does not reuse pinned memory until its transfer is done, and the stream orders the transfer after
        the kernels that read the last table.
        """
        cells = self.table.cells.tobytes()
        if is_capturing(self._device):
            # Every replay reads this memory again. It was set aside because pinning is no part of a graph.
            source = self._pinned(self.table.cells) if self._spare is None else self._spare
            source.numpy()[:] = self.table.cells
            self._read_by_graphs.append(source)
            self._spare = None
        else:
            if self._spare is None:
                self._spare = self._pinned(self.table.cells)
            if cells == self._uploaded and not self._read_by_graphs:
                return
            source = self._pinned(self.table.cells)
        self._uploaded = b""
        self._cells.copy_(source, non_blocking=True)
        self._uploaded = cells


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
