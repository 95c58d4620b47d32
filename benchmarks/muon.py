"""Muon against torch.optim.Muon: the time of a step, and the accuracy of its orthogonalisation.

python benchmarks/muon.py [speed | accuracy]
"""

import argparse
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from nesterov.lab.bench import shapes, steps, table, timing
from nesterov.lab.reproduce.autoencoder import Autoencoder


def matrices(model: shapes.Shapes) -> shapes.Shapes:
    """torch's Muon takes nothing else, so convolutions are flattened for both."""
    return [(shape[0], torch.Size(shape[1:]).numel()) for shape in model if len(shape) > 1]


def block(width: int) -> shapes.Shapes:
    return matrices(shapes.transformer(width, layers=1))[2:]  # without the embeddings


def gated_block(width: int, hidden: int, key_width: int) -> shapes.Shapes:
    return [(width, width), (key_width, width), (hidden, width)] * 2 + [(width, hidden)]


TUNED_ON = {
    "GPT-2 small block": block(768),
    "4 blocks of width 384": block(384) * 4,
    "200 LoRA matrices of rank 8": shapes.lora(200),
    "300 matrices of 64 x 64": [(64, 64)] * 300,
    "200 matrices of 128 x 128": [(128, 128)] * 200,
    "MNIST autoencoder": matrices([param.shape for param in Autoencoder().parameters()]),
}
HELD_OUT = {
    "GPT-2 medium block": block(1024),
    "Qwen2.5-0.5B block": gated_block(896, 4864, 128),
    "Llama 3.2 1B block": gated_block(2048, 8192, 512),
    "One block of width 192": block(192),
    "6 blocks of width 256": block(256) * 6,
    "448 LoRA matrices of rank 16, width 1024": shapes.lora(448, 1024, 16),
    "400 matrices of 48 x 96": [(48, 96)] * 400,
    "ResNet-18": matrices(shapes.RESNET18),
}


def speed(only: str) -> None:
    table.print_header()
    for work, sizes in (TUNED_ON | HELD_OUT).items():
        if not re.search(only, work):
            continue
        methods = {method: steps.ours("Muon", ns_method=method) for method in ("classic", "quick")}
        factories = {**methods, "torch Muon": steps.stock("Muon")}
        seconds = timing.medians({name: steps.alone(factory, sizes) for name, factory in factories.items()}, 1.0)
        for method in methods:
            label = f"{method}, {work}" + " *" * (work in HELD_OUT)
            table.print_row(label, seconds[method], {"torch Muon": seconds["torch Muon"]})
    print("\n* No constant was tuned on these shapes.")


def gradients(rows: int, columns: int) -> Iterator[tuple[str, Tensor]]:
    yield "Gaussian", torch.randn(rows, columns)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    for power in (0.5, 1, 2):
        yield f"σ_i = i^-{power}", left * torch.arange(1.0, len(right) + 1) ** -power @ right


def errors(gradient: Tensor, copies: int) -> Iterator[float]:
    """How far each library's step is from the same polynomial of exact singular values, for a wide matrix."""
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    for factory in (steps.ours, steps.stock):
        weights = [torch.zeros_like(gradient, requires_grad=True) for _ in range(copies)]
        optimizer = factory("Muon", lr=1.0, momentum=0.0)(weights)
        for weight in weights:
            weight.grad = gradient
        optimizer.step()
        (a, b, c), x = optimizer.defaults["ns_coefficients"], values / values.norm()
        for _ in range(optimizer.defaults["ns_steps"]):
            x = a * x + b * x**3 + c * x**5
        exact = left * x @ right
        yield float((weights[0].detach() + exact).norm() / exact.norm())


def accuracy() -> None:
    print("| Matrices | Spectrum | Our error | torch's error |\n|---|---|---|---|")
    torch.manual_seed(0)
    for copies, rows, columns in [(1, 768, 3072), (1, 768, 768), (16, 64, 256), (1, 16, 144)]:
        for spectrum, gradient in gradients(rows, columns):
            ours, stock = errors(gradient, copies)
            print(f"| {copies} of {rows} x {columns} | {spectrum} | {ours:.2%} | {stock:.2%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "accuracy"])
    parser.add_argument("--only", default="", metavar="REGEX", help="time just the matrices whose names match")
    arguments = parser.parse_args()
    print(table.describe_machine(), end="\n\n")
    if arguments.part != "accuracy":
        speed(arguments.only)
    if arguments.part != "speed":
        accuracy()
