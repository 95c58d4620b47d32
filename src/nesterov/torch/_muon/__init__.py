"""Muon: the class, its routes, and the orthogonalisation that its rule applies to batches of matrices."""

from .optimizer import Muon

__all__ = ["Muon"]
