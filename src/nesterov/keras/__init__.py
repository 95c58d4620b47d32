"""Replacements for the optimizers of Keras 3, on its JAX, torch and TensorFlow back ends."""

from nesterov._extras import requiring

with requiring("keras"):
    try:
        import keras  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name == "keras":
            raise
        raise ImportError(f"Keras needs {error.name}; install it, or name another back end in KERAS_BACKEND") from error

from ._adam import Adam, Adamax, AdamW, Nadam, Nadamax
from ._ademamix import AdEMAMix
from ._from_rule import from_rule
from ._modes import ScheduleFreeModes
from ._momentum import SGD, RMSprop
from ._schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adam",
    "AdamW",
    "Adamax",
    "Nadam",
    "Nadamax",
    "RMSprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeModes",
    "ScheduleFreeSGD",
    "from_rule",
]
