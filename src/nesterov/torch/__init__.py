"""Replacements for the optimizers of `torch.optim`, and more of their family."""

from nesterov._extras import requiring

with requiring("torch"):
    import torch  # noqa: F401

from ._adam import Adam, Adamax, AdamW
from ._backward import step_in_backward
from ._egd import EGD
from ._muon import Muon
from ._nadam import NAdam, NAdamax, NAdamW
from ._optimizer import FusedOptimizer
from ._rmsprop import RMSprop
from ._sgd import NAG, SGD

__all__ = [
    "EGD",
    "NAG",
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "FusedOptimizer",
    "Muon",
    "NAdam",
    "NAdamW",
    "NAdamax",
    "RMSprop",
    "step_in_backward",
]
