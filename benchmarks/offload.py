"""The step on 100 M offloaded weights beside DeepSpeed's own: make benchmark-offload

DeepSpeed compiles its optimizer on first use, which takes a C++ compiler.
"""

import os
import tempfile
import time
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from races import compare
from torch import nn

from nesterov.lab.bench import table
from nesterov.lab.bench.steps import alone, ours

LAYERS, WIDTH = 25, 2000
OURS = {"float32 state": ours("AdamW"), "8-bit state": ours("AdamW", state_dtype="int8")}


def under_deepspeed(factory, stage):
    """Two samplers: of the optimizer's steps as DeepSpeed calls them, and of DeepSpeed's whole step around those."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    weights, biases = ([getattr(layer, name) for layer in model] for name in ("weight", "bias"))
    # At a higher rate so deep a chain diverges, and DeepSpeed then skips its steps.
    optimizer = factory([{"params": weights}, {"params": biases, "weight_decay": 0.0}], lr=1e-6)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    step, inside = optimizer.step, []

    def timed_step(*args, **kwargs):
        start = time.perf_counter()
        step(*args, **kwargs)
        inside.append(time.perf_counter() - start)

    def sample(whole):
        engine.backward(engine(torch.rand(1, WIDTH, dtype=torch.bfloat16)).float().square().mean())
        inside.clear()
        start = time.perf_counter()
        engine.step()
        assert inside, "DeepSpeed skipped the step"
        return time.perf_counter() - start if whole else sum(inside)

    optimizer.step = timed_step
    return partial(sample, whole=False), partial(sample, whole=True)


def main():
    theirs = partial(DeepSpeedCPUAdam, weight_decay=0.01)
    print(table.describe_machine(), end="\n\n")
    table.print_header()
    for name, factory in OURS.items():
        on = partial(alone, shapes=[(LAYERS * WIDTH * WIDTH,)])
        compare(f"{name}, alone", on(factory), {"DeepSpeedCPUAdam": on(theirs)}, seconds=4)
    for stage in (2, 3):
        peers = under_deepspeed(theirs, stage)
        for name, factory in OURS.items():
            works = f"{name}, called by ZeRO {stage}", f"{name}, ZeRO {stage}'s whole step"
            for work, mine, peer in zip(works, under_deepspeed(factory, stage), peers, strict=True):
                compare(work, mine, {"DeepSpeedCPUAdam": peer})


if __name__ == "__main__":
    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        main()
