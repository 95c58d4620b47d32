"""Prints comparisons as a Markdown table, a line at a time."""

import os
import platform
from collections.abc import Mapping
from importlib.metadata import version

_WIDTHS = (46, 10, 32, 10, 8)


def describe_machine(device: str = "cpu") -> str:
    import torch  # the table itself also serves front ends that have no torch

    where = f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"
    if device.startswith("cuda"):
        where = torch.cuda.get_device_name(device)
    return f"{where}; " + ", ".join(f"{name} {version(name)}" for name in ("nesterov", "torch", "llvmlite"))


def _print_line(*cells: str) -> None:
    padded = (cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True))
    print(f"| {' | '.join(padded)} |", flush=True)


def print_header() -> None:
    _print_line("Work", "Ours, ms", "Peer", "Peer, ms", "Speed-up")
    _print_line(*["-" * width for width in _WIDTHS])


def print_row(work: str, ours: float, peers: Mapping[str, float]) -> None:
    """Compare our seconds with those of the fastest of `peers`."""
    peer = min(peers, key=peers.__getitem__)
    _print_line(work, f"{ours * 1e3:.3g}", peer, f"{peers[peer] * 1e3:.3g}", f"{peers[peer] / ours:.2f}x")
