"""Replacements for optax's optimizers, with the same arguments and the same state."""

from nesterov._extras import requiring

with requiring("optax"):
    import optax  # noqa: F401

from ._adam import adam, adamax, adamw, nadam, nadamax, nadamw
from ._ademamix import ademamix
from ._from_rule import from_rule
from ._momentum import rmsprop, sgd
from ._rounding import stochastic_rounding
from ._schedule_free import schedule_free_adamw, schedule_free_eval_params, schedule_free_sgd
from ._transform import RoundingState, RuleState, ScaleByNadamState, ScheduledTraceState

__all__ = [
    "RoundingState",
    "RuleState",
    "ScaleByNadamState",
    "ScheduledTraceState",
    "adam",
    "adamax",
    "adamw",
    "ademamix",
    "from_rule",
    "nadam",
    "nadamax",
    "nadamw",
    "rmsprop",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "sgd",
    "stochastic_rounding",
]
