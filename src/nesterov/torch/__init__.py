"""Replacements for the optimizers of `torch.optim`, more of their family, and your own."""

from nesterov._extras import requiring

with requiring("torch"):
    import torch  # noqa: F401

from ._adam import Adam, Adamax, AdamW, SparseAdam
from ._ademamix import AdEMAMix
from ._backward import step_in_backward
from ._egd import EGD
from ._engine.backends import use_kernels
from ._from_rule import from_rule
from ._muon import Muon
from ._nadam import NAdam, NAdamax, NAdamW
from ._optimizer import FusedOptimizer
from ._rmsprop import RMSprop
from ._schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from ._sgd import NAG, SGD

__all__ = [
    "EGD",
    "NAG",
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "Adamax",
    "FusedOptimizer",
    "Muon",
    "NAdam",
    "NAdamW",
    "NAdamax",
    "RMSprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "SparseAdam",
    "from_rule",
    "step_in_backward",
    "use_kernels",
]
