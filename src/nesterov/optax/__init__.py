"""Replacements for optax's optimizers, with the same arguments and the same state."""

from nesterov._extras import requiring

with requiring("optax"):
    import optax  # noqa: F401

from ._adam import adam, adamax, adamw, nadam, nadamax, nadamw
from ._from_rule import from_rule
from ._momentum import rmsprop, sgd
from ._transform import RuleState, ScaleByNadamState, ScheduledTraceState

__all__ = [
    "RuleState",
    "ScaleByNadamState",
    "ScheduledTraceState",
    "adam",
    "adamax",
    "adamw",
    "from_rule",
    "nadam",
    "nadamax",
    "nadamw",
    "rmsprop",
    "sgd",
]
