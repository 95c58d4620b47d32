"""Which compiled back end, if any, serves a device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import torch

from nesterov.kernels import cpu
from nesterov.kernels.graph import Graph
from nesterov.kernels.table import Table


class Batch(Protocol):
    table: Table

    def run(self) -> None: ...


class Backend(NamedTuple):
    name: str
    batch: Callable[[Graph, Sequence[int]], Batch]
    takes_float16: bool = True


@cache
def backend_for(device: torch.device) -> Backend | None:
    if device.type == "cpu":
        team = cpu.openmp_team(torch._C.__file__)
        return Backend(
            "cpu", lambda graph, sizes: cpu.Batch(graph, sizes, team, torch.get_num_threads), cpu.supports_float16()
        )
    return None


def counter_device(device: torch.device) -> torch.device:
    """A kernel advances counters where it runs. The plain path is quickest with them on the host."""
    return device if backend_for(device) else torch.device("cpu")
