"""Random bits for stochastic rounding, as a pure function of the step, the tensor and the element."""

from typing import Any

from nesterov.rules import Array

HALF = 0x8000
"""In place of a draw, this rounds to nearest."""

_GOLDEN = 0x9E3779B1 - 2**32  # int32 arithmetic wraps around on every back end


class Dither:
    """Draws 16 uniform bits for each element.

    Unbiased rounding needs bits that are fresh at each step; across elements, pairwise independence is
    enough. So the costly hash runs once per tensor, to pick `a` and `b` of the universal hash `a·index + b`.
    """

    def __init__(self, xp: Any, step: Array, ordinal: Array, index: Array) -> None:
        offset = _hash(_hash(xp.astype(step, xp.int32)) + xp.astype(ordinal, xp.int32))
        self._bits = index * (_hash(offset + _GOLDEN) | 1) + offset

    def draw(self) -> Array:
        bits, self._bits = self._bits, self._bits * _GOLDEN
        return _shift_right(bits, 16)


def _hash(x: Array) -> Array:
    """The finaliser of MurmurHash3."""
    x = (x ^ _shift_right(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift_right(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift_right(x, 16)


def _shift_right(x: Array, places: int) -> Array:
    return (x >> places) & ((1 << (32 - places)) - 1)
