"""Warm-up and decay of the learning rate."""

import math
from collections.abc import Callable
from typing import Literal

Decay = Literal["linear", "cosine"]

DECAYS: dict[Decay, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def rate_factor(step: int, steps: int, warmup: float, decay: Decay | None) -> float:
    """The share of the peak rate in a step, counted from 0. No step has a rate of zero."""
    rising = round(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return DECAYS[decay]((step - rising) / (steps - rising)) if decay else 1.0
