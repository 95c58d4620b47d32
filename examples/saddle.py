"""EGD leaves a saddle that stalls momentum.

    f(x, y) = 50·x² + 0.01·(y² − 1)² / 4

has a saddle at the origin and minima at y = ±1. Near the saddle the curvature is 100 along x and −0.01 along y.
The first limits momentum's learning rate, at which y hardly grows. EGD divides each coordinate's step by the size
of its own curvature, so y grows as fast as x shrinks.
"""

from functools import partial

import torch

from nesterov.torch import EGD, SGD

STEPS = 200
SADDLE_LOSS = 0.0025

# At momentum 0.9, classical momentum diverges along x above lr = 0.038, and Nesterov's above 0.0136.
OPTIMIZERS = {
    "Momentum": partial(SGD, lr=0.035, momentum=0.9),
    "Nesterov": partial(SGD, lr=0.013, momentum=0.9, nesterov=True),
    "EGD": partial(EGD, lr=0.3),
    "EGD, Nesterov": partial(EGD, lr=0.3, nesterov=True),
}


def surface(point):
    x, y = point
    return 50 * x**2 + SADDLE_LOSS * (y**2 - 1) ** 2


def descend(build):
    """The loss before each step."""
    point = torch.tensor([0.1, 0.001], requires_grad=True)
    optimizer = build([point])

    def backpropagate():
        optimizer.zero_grad()
        loss = surface(point)
        loss.backward()
        return loss

    # EGD needs the loss with its graph, and calls backward() itself.
    closure = partial(surface, point) if isinstance(optimizer, EGD) else backpropagate
    return [optimizer.step(closure).item() for _ in range(STEPS + 1)]


if __name__ == "__main__":
    shown = range(0, STEPS + 1, 50)
    print(f"The loss is {SADDLE_LOSS} at the saddle and 0 at a minimum.\n")
    print("After step".ljust(14), *(f"{step:9}" for step in shown))
    for name, build in OPTIMIZERS.items():
        losses = descend(build)
        print(name.ljust(14), *(f"{losses[step]:9.6f}" for step in shown))
