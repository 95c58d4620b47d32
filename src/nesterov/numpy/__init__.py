"""Optimizers that update NumPy arrays in place, in one pass over memory. They need no framework."""

from ._adaptive import Adam, Adamax, AdamW, NAdam, NAdamax, NAdamW, RMSprop
from ._optimizer import Optimizer, from_rule
from ._scipy import scipy_method
from ._sgd import NAG, SGD

__all__ = [
    "NAG",
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "NAdamW",
    "NAdamax",
    "Optimizer",
    "RMSprop",
    "from_rule",
    "scipy_method",
]
