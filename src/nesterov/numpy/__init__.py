"""Optimizers that update NumPy arrays in place, in one pass over memory. They need no framework."""

from ._adaptive import Adam, Adamax, AdamW, AdEMAMix, NAdam, NAdamax, NAdamW, RMSprop
from ._optimizer import Optimizer, from_rule
from ._schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from ._scipy import scipy_method
from ._sgd import NAG, SGD

__all__ = [
    "NAG",
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "NAdamW",
    "NAdamax",
    "Optimizer",
    "RMSprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "from_rule",
    "scipy_method",
]
