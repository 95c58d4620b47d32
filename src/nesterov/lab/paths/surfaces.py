"""Two-dimensional losses, and the paths that optimizers take on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nesterov.torch import NAG, SGD, Adam, NAdam

Points = NDArray[np.float64]
Builder = Callable[[list[Tensor]], torch.optim.Optimizer]

MOMENTUM = 0.9


@dataclass(frozen=True)
class Surface:
    """`plain_lr` is the rate of SGD, Momentum and NAG; `adaptive_lr` that of Adam and Nadam."""

    name: str
    loss: Callable[[Tensor, Tensor], Tensor]
    start: tuple[float, float]
    minima: list[tuple[float, float]]
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    steps: int
    plain_lr: float
    adaptive_lr: float

    def optimizers(self) -> dict[str, Builder]:
        return {
            "SGD": partial(SGD, lr=self.plain_lr),
            "Momentum": partial(SGD, lr=self.plain_lr, momentum=MOMENTUM),
            "NAG": partial(NAG, lr=self.plain_lr, momentum=MOMENTUM),
            "Adam": partial(Adam, lr=self.adaptive_lr, betas=(MOMENTUM, 0.999)),
            "Nadam": partial(NAdam, lr=self.adaptive_lr, betas=(MOMENTUM, 0.999), variant="paper"),
        }

    def trace(self, build: Builder) -> Points:
        """The start and the point after each step, as `(steps + 1, 2)` coordinates."""
        point = torch.tensor(self.start, dtype=torch.float64, requires_grad=True)
        optimizer = build([point])

        def closure() -> float:
            optimizer.zero_grad()
            loss = self.loss(*point)
            loss.backward()
            return loss.item()

        path = [point.tolist()]
        for _ in range(self.steps):
            optimizer.step(closure)
            path.append(point.tolist())
        return np.array(path)


SURFACES = [
    Surface(
        "Ravine",
        lambda x, y: (x**2 + 25 * y**2) / 2,
        start=(-4, 1),
        minima=[(0, 0)],
        x_range=(-4.5, 2.5),
        y_range=(-1.3, 1.3),
        steps=100,
        plain_lr=0.012,
        adaptive_lr=0.15,
    ),
    Surface(
        "Rosenbrock",
        lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2,
        start=(-1.2, 2),
        minima=[(1, 1)],
        x_range=(-2, 1.6),
        y_range=(-0.5, 2.5),
        steps=1000,
        plain_lr=0.0005,
        adaptive_lr=0.08,
    ),
    Surface(
        "Saddle",
        lambda x, y: x**2 + (y**2 - 1) ** 2 / 4,
        start=(-1.5, 0.001),
        minima=[(0, -1), (0, 1)],
        x_range=(-1.8, 1.2),
        y_range=(-1.3, 1.6),
        steps=150,
        plain_lr=0.03,
        adaptive_lr=0.06,
    ),
]

# A bowl and a rate at which the second step overshoots, which is when looking ahead matters.
BOWL = Surface(
    "Bowl",
    lambda x, y: (x**2 + 3 * y**2) / 2,
    start=(-4, 1.6),
    minima=[(0, 0)],
    x_range=(-4.4, 0.6),
    y_range=(-1.5, 2),
    steps=2,
    plain_lr=0.22,
    adaptive_lr=0.22,
)
