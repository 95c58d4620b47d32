"""Random bits for stochastic rounding, as a pure function of the step, the tensor and the element."""

from nesterov.rules import Array

from .values import astype, index


def dither(step: Array, ordinal: Array) -> Array:
    """A uniform int32 for each element. Its top bits are the best.

    Unbiased rounding needs bits that are fresh at each step. Across elements, pairwise independence is
    enough, so the costly hash runs once per tensor and picks `a` and `b` of the universal hash `a·index + b`.
    int32 arithmetic wraps around on every back end.
    """
    b = _hash(_hash(astype(step if step.dtype == "int32" else step % 2**31, "int32")) + astype(ordinal, "int32"))
    a = _hash(b + 1) | 1
    return index() * a + b


def _hash(x: Array) -> Array:
    """The finaliser of MurmurHash3."""
    x = (x ^ top_bits(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ top_bits(x, 19)) * (0xC2B2AE35 - 2**32)
    return x ^ top_bits(x, 16)


def top_bits(x: Array, count: int) -> Array:
    return (x >> (32 - count)) & ((1 << count) - 1)
