"""Compiles the Triton kernels with no GPU, and prints what their code shows as JSON. Needs no interpreter."""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import triton
from graphs import GRAPHS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nesterov.kernels.gpu.compiler import OPTIONS, compiled
from nesterov.kernels.gpu.source import TILE

TYPES = {"table": "*i64", "coefficients": "*fp64", "chunks": "*i64", "columns": "i32"}
BITS = r"(?:\.v(\d))?\.[bfsu](\d+)"
REGISTERS, WARPS, BLOCKS = 65536, 64, 32  # what one multiprocessor of sm_80 or sm_90 holds


def built(kernel, warps, capability):
    source = ASTSource(kernel, {name: TYPES[name] for name in kernel.arg_names})
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps, **OPTIONS}).asm


def count_16_byte(instruction, text):
    return Counter(int(lanes or 1) * int(bits) for lanes, bits in re.findall(instruction + BITS, text))[128]


def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", text)}


def described(graph, capability):
    kernels = compiled(*graph)
    built(kernels.prepare, 1, capability)
    code = built(kernels.work, kernels.warps, capability)
    used, per_thread = resources(code["cubin"]), TILE // (32 * kernels.warps)
    per_block = -(-used["REG"] // 8) * 8 * 32 * kernels.warps  # a thread gets registers in eights
    return {
        "wide bytes": [16 * count_16_byte(op, code["ptx"]) / per_thread for op in (r"ld\.global", r"st\.global")],
        "registers": used["REG"],
        "occupancy": min(1, min(BLOCKS, REGISTERS // per_block) * kernels.warps / WARPS),
        "spilt bytes": used["STACK"] + used["LOCAL"],
    }


if __name__ == "__main__":
    print(json.dumps({name: described(build(), int(sys.argv[1])) for name, build in GRAPHS.items()}))
