"""The GPU back end: each pass as two Triton kernels, launched once each for any number of tensors."""

from .batch import GpuBatch, is_capturing

__all__ = ["GpuBatch", "is_capturing"]
