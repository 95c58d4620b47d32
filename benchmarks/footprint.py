"""The first step's delay and peak memory, each in a new process (Linux): python benchmarks/footprint.py"""

import ctypes
import math
import multiprocessing
import re
import time
from pathlib import Path

import torch

from nesterov.lab.bench import shapes
from nesterov.lab.bench.steps import ours, parameters, stock
from nesterov.torch import step_in_backward

BF16, FP32, INT8 = torch.bfloat16, torch.float32, torch.int8
CORRECTED = ours("NAdamW", state_dtype=INT8, weight_correction=True)
MODES = {
    "torch NAdam, foreach": (FP32, stock("NAdam", foreach=True)),
    "torch AdamW, fused": (FP32, stock("AdamW", fused=True)),
    "fp32": (FP32, ours("NAdamW")),
    "fp32, clipping and averaging": (FP32, ours("NAdamW", max_grad_norm=1.0, ema_decay=0.999)),
    "fp32 weights, bf16 state": (FP32, ours("NAdamW", state_dtype=BF16)),
    "fp32 weights, 8-bit state": (FP32, ours("NAdamW", state_dtype=INT8)),
    "bf16 weights and state": (BF16, ours("NAdamW")),
    "corrected bf16 weights, 8-bit state": (BF16, CORRECTED),
    "the same, stepped in backward": (BF16, CORRECTED),
}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(mode):
    dtype, factory = MODES[mode]
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**16)  # so that a freed tensor leaves the process at once
    small = factory(parameters(shapes.RESNET18, dtype=dtype))
    start = time.perf_counter()
    small.step()
    first_step = time.perf_counter() - start

    del small
    baseline = resident("VmRSS")
    params = parameters(shapes.GPT2_SMALL, dtype=dtype)
    optimizer = factory(params)
    step = optimizer.step
    if "backward" in mode:
        optimizer.zero_grad()
        step_in_backward(optimizer)

        def step():
            sum(param.sum() for param in params).backward()

    step()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    between = resident("VmRSS") - baseline
    step()
    step()
    peak, weights = resident("VmHWM") - baseline, sum(map(math.prod, shapes.GPT2_SMALL))
    tensors = [*params, *(p.grad for p in params), *(t for state in optimizer.state.values() for t in state.values())]
    counted = sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor))
    per_weight = " | ".join(f"{size / weights:.2f}" for size in (counted, between, peak))
    print(f"| {mode} | {first_step:.2f} | {per_weight} |", flush=True)


if __name__ == "__main__":
    print(
        "| Mode | First step of ResNet-18, s | Bytes per weight, counted | Resident | Peak |\n|---|---|---|---|---|",
        flush=True,
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.map(measure, MODES, chunksize=1)
