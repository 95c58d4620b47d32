"""The optimizers of `nesterov.torch` under Hugging Face's `Trainer`."""

from nesterov._extras import requiring

with requiring("huggingface"):
    import transformers  # noqa: F401

from ._callback import ShipAverage
from ._optimizers import optimizer_factory, optimizer_for

__all__ = ["ShipAverage", "optimizer_factory", "optimizer_for"]
