"""Compiles the Triton kernels with no GPU, and prints what their PTX shows as JSON. Needs no interpreter."""

import json
import re
import sys
from collections import Counter

import triton
from graphs import GRAPHS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nesterov.kernels.gpu.compiler import compiled
from nesterov.kernels.gpu.source import TILE

TYPES = {"table": "*i64", "coefficients": "*fp64", "chunks": "*i64", "columns": "i32"}
BITS = r"(?:\.v(\d))?\.[bfsu](\d+)"


def ptx(kernel, warps, capability):
    source = ASTSource(kernel, {name: TYPES[name] for name in kernel.arg_names})
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps}).asm["ptx"]


def count_16_byte(instruction, text):
    return Counter(int(lanes or 1) * int(bits) for lanes, bits in re.findall(instruction + BITS, text))[128]


def bytes_in_wide_accesses(graph, capability):
    """Read and written, per element."""
    kernels = compiled(*graph)
    ptx(kernels.prepare, 1, capability)
    text = ptx(kernels.work, kernels.warps, capability)
    per_thread = TILE // (32 * kernels.warps)
    return [16 * count_16_byte(op, text) / per_thread for op in (r"ld\.global", r"st\.global")]


if __name__ == "__main__":
    print(json.dumps({name: bytes_in_wide_accesses(build(), int(sys.argv[1])) for name, build in GRAPHS.items()}))
