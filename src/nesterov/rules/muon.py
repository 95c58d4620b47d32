"""The elementwise part of Muon (Jordan et al., 2024), and the length of its step."""

import math
from dataclasses import dataclass
from typing import Any

from .base import Array, Clock, Hyper, Moment, Rule, State, decaying_mean, nesterov_mean


@dataclass(frozen=True, kw_only=True)
class MuonMomentum(Rule):
    """The direction that Muon orthogonalises. That discards its length, so it has no α and no bias correction."""

    nesterov: bool = True

    variants = ("torch",)
    moments = (Moment("momentum_buffer", signed=True),)
    counts_steps = False

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        m = decaying_mean(state["momentum_buffer"], g, clock.mu)
        return nesterov_mean(m, g, clock) if self.nesterov else m, {"momentum_buffer": m}


def shape_factor(adjust_lr_fn: str | None, rows: int, columns: int) -> float:
    """What multiplies an orthogonal step. "match_rms_adamw" gives it AdamW's size (Liu et al., 2025)."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / max(1, columns)))
