"""Replacements for optax's optimizers, with the same arguments and the same state."""

from nesterov._extras import requiring

with requiring("optax"):
    import optax  # noqa: F401

from ._adam import adam, adamax, adamw, nadam, nadamax, nadamw
from ._momentum import rmsprop, sgd
from ._transform import ScaleByNadamState, ScheduledTraceState

__all__ = [
    "ScaleByNadamState",
    "ScheduledTraceState",
    "adam",
    "adamax",
    "adamw",
    "nadam",
    "nadamax",
    "nadamw",
    "rmsprop",
    "sgd",
]
