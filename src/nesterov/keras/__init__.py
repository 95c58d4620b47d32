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
from ._from_rule import from_rule
from ._momentum import SGD, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Adamax", "Nadam", "Nadamax", "RMSprop", "from_rule"]
