"""One pair of Triton kernels, bound to the sizes of the tensors that it will update."""

from collections.abc import Sequence

import torch

from ..graph import Graph
from ..table import Table
from .compiler import compile_graph
from .source import PREPARE_LANES


class Batch:
    """Fill `table`, then call `run` as often as its addresses stay valid. Nothing waits for the device.

    On the device "cpu" this needs Triton's interpreter.
    """

    def __init__(self, graph: Graph, sizes: Sequence[int], device: torch.device) -> None:
        self.table, self._kernels, self._device = Table(graph, sizes), compile_graph(graph), device
        self._host_cells = torch.from_numpy(self.table.cells)
        self._cells = torch.empty_like(self._host_cells, device=device)
        self._chunks = self._pinned(torch.from_numpy(self.table.chunks)).to(device, non_blocking=True)
        self._coefficients = torch.empty((len(sizes), 1 + len(graph.coefficients)), dtype=torch.float64, device=device)
        self._uploaded_version = -1
        self._spare: torch.Tensor | None = None
        self._read_by_graphs: list[torch.Tensor] = []

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self._device.type == "cuda" else tensor.clone()

    def run(self) -> None:
        columns, kernels = self.table.columns, self._kernels
        with torch.cuda.device_of(self._cells):  # Triton launches on that device's current stream
            self._upload()
            kernels.prepare[(-(-columns // PREPARE_LANES),)](self._cells, self._coefficients, columns, num_warps=1)
            if chunks := len(self.table.chunks):
                kernels.work[(chunks,)](self._cells, self._coefficients, self._chunks, columns, num_warps=kernels.warps)

    def _upload(self) -> None:
        """Send the table from a copy of its own, since the host runs ahead and will edit it for later steps.

        torch does not reuse pinned memory until its transfer is done, and the stream orders the transfer after
        the kernels that read the last table.
        """
        if is_capturing(self._device):
            # Every replay reads this memory again. It was set aside because pinning is no part of a graph.
            source = self._pinned(self._host_cells) if self._spare is None else self._spare.copy_(self._host_cells)
            self._read_by_graphs.append(source)
            self._spare = None
        else:
            if self._spare is None:
                self._spare = self._pinned(self._host_cells)
            if self._uploaded_version == self.table.version and not self._read_by_graphs:
                return
            source = self._pinned(self._host_cells)
        self._cells.copy_(source, non_blocking=True)
        self._uploaded_version = self.table.version


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
