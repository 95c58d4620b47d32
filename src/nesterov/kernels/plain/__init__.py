"""The back end that takes anything: a pass as operations on lists of torch tensors, in place where it can be."""

from .batch import Deferred, PlainBatch, has_float64

__all__ = ["Deferred", "PlainBatch", "has_float64"]
