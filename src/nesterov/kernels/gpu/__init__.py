"""The GPU back end: a graph as two Triton kernels, launched once each for any number of tensors."""

from .batch import Batch, is_capturing

__all__ = ["Batch", "is_capturing"]
