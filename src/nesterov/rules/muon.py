"""Muon (Jordan et al., 2024), and the length of its step."""

import math
from collections.abc import Callable
from typing import Any, Literal

from .keywords import NonNegative, OfStep
from .language import Array, Moment, rule
from .parts import Decay, decaying_mean, nesterov_mean


@rule(momentum_buffer=Moment())
def muon(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    orthogonalize: Callable[[Any], Any],
    lr: NonNegative = 1e-3,
    momentum: NonNegative = 0.95,
    weight_decay: NonNegative = 0.1,
    cautious_decay: bool = False,
    nesterov: bool = True,
    momentum_schedule: OfStep | None = None,
    variant: Literal["torch"] = "torch",
) -> Array:  # fmt: skip
    """Orthogonalisation discards the length of the direction, so the mean needs no bias correction."""
    mu = momentum_schedule or (lambda t: momentum)
    m = state.momentum_buffer = decaying_mean(state.momentum_buffer, grad, mu(t))
    direction = nesterov_mean(m, grad, mu(t), mu(t + 1)) if nesterov else m
    return Decay(xp, weight, weight_decay, True, cautious_decay).in_step(lr * xp.apply(orthogonalize, direction), lr)


SHAPE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys([None, "original"], lambda rows, columns: math.sqrt(max(1, rows / max(1, columns)))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),  # AdamW's size (Liu et al., 2025)
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / max(1, columns)),
}
"""What multiplies an orthogonal step, by `adjust_lr_fn`."""
