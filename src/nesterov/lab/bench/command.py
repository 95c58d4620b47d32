"""`nesterov bench`: the NAdam step against torch's, on this machine."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from nesterov.lab.devices import usable_device

from . import shapes, steps, table
from .timing import Sampler, medians


def run(arguments: argparse.Namespace) -> None:
    device = str(usable_device(arguments.device))
    model, batch = steps.perceptron(784, 1024, 1024, 10).to(device), torch.rand(64, 784, device=device)
    works: dict[str, Callable[[steps.Factory], Sampler]] = {
        "6-tensor MLP, 13 k weights": partial(steps.alone, shapes=shapes.mlp(64, 96, 64, 10), device=device),
        "200 LoRA matrices, 1.2 M weights": partial(steps.alone, shapes=shapes.lora(200), device=device),
        "ResNet-18, 12 M weights": partial(steps.alone, shapes=shapes.RESNET18, device=device),
        "in a training loop, 1.9 M weights": partial(steps.in_loop, model=model, batch=batch),
    }
    nadams, fused = steps.eager_peers("NAdam"), {"torch Adam, fused": steps.stock("Adam", fused=True)}
    print(f"One NAdam step in float32: medians of interleaved runs.\n{table.describe_machine(device)}\n")
    table.print_header()
    for work, sampler in works.items():
        factories = {"ours": steps.ours("NAdam"), **nadams, **fused}
        seconds = medians({name: sampler(factory) for name, factory in factories.items()})
        for peers in (nadams, fused):
            table.print_row(work, seconds["ours"], {name: seconds[name] for name in peers})
