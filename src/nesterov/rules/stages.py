"""What happens to a gradient before any rule, and to a weight after it."""

from .base import Array, Hyper


def with_l2_penalty(g: Array, weight: Array, h: Hyper) -> Array:
    return g + h.weight_decay * weight


def with_decoupled_decay(step: Array, weight: Array, h: Hyper) -> Array:
    """The decay of AdamW (Loshchilov and Hutter, 2019), which bypasses the moments."""
    return step + h.lr * h.weight_decay * weight


def averaged(average: Array, weight: Array, h: Hyper) -> Array:
    return average + (1 - h.ema_decay) * (weight - average)
