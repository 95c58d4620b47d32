"""Spells out, in a few primitive operations, those that processors and Triton lack."""

import math
from collections.abc import Callable
from typing import Any

from nesterov.rules import Array

from .nodes import Node
from .values import Value, astype, bitcast, isnan, operation, where


def lowered(original: Node) -> Node:
    """A rewrite for `Pass.rewritten`."""
    if original.op == "usually":
        return original.args[1]
    args = [Value(arg) for arg in original.args]
    if original.op == "astype":
        return converted(args[0], original.dtype).node  # type: ignore[no-any-return]
    return _SPELLINGS[original.op](*args).node if original.op in _SPELLINGS else original


def converted(x: Array, dtype: str) -> Array:
    # Few processors convert bfloat16, which is the upper half of a float32.
    if x.dtype == "bfloat16":
        return converted(bitcast(astype(bitcast(x, "int16"), "int32") << 16, "float32"), dtype)
    if dtype == "bfloat16":
        x = astype(x, "float32")
        bits = bitcast(x, "int32")
        to_even = where(isnan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return bitcast(astype(to_even, "int16"), dtype)
    if {x.dtype, dtype} == {"float16", "float64"}:  # nor do they go between these in one step
        x = astype(x, "float32")
    return astype(where(x, 1, 0) if x.dtype == "bool" else x, dtype)


def _maximum(a: Array, b: Array) -> Array:
    return where(a > b if "int" in a.dtype else (a > b) | isnan(a), a, b)


def _minimum(a: Array, b: Array) -> Array:
    return where(a < b if "int" in a.dtype else (a < b) | isnan(a), a, b)


def _sign(x: Array) -> Array:
    return where(x > 0, 1, where(x < 0, -1, x))


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "maximum": _maximum,
    "minimum": _minimum,
    "sign": _sign,
    "finite": lambda x: where(abs(x) == math.inf, 0, x),
}


def tanh(x: Array, exp: Callable[[Array], Array]) -> Array:
    """From a continued fraction near 0, where 1 − e^(−2x) would cancel."""
    square, depth = x * x, 7 if x.dtype == "float64" else 3
    above, below = 2.0 * depth + 3, 1.0
    for odd in range(2 * depth + 1, 0, -2):
        above, below = odd * above + square * below, above
    decayed = exp(-2 * abs(x))
    is_small = abs(x) < 0.5
    return where(is_small, x * below, _sign(x) * (1 - decayed)) / where(is_small, above, 1 + decayed)


def power(base: Array, exponent: Array, exp: Callable[[Array], Array], log: Callable[[Array], Array]) -> Array:
    """As C's `pow`: a negative base takes whole exponents, and 1 to any power is 1, as is anything to the 0."""
    size = where((abs(base) == 1) & ~isnan(exponent), 1, exp(exponent * log(abs(base))))
    is_whole = operation("floor", exponent) == exponent
    is_odd = is_whole & (operation("floor", exponent * 0.5) != exponent * 0.5)
    has_sign = bitcast(base, "int64" if base.dtype == "float64" else "int32") < 0
    signed = where((base < 0) & (base > -math.inf) & ~is_whole, math.nan, where(has_sign & is_odd, -size, size))
    return where((exponent == 0) | (base == 1), 1, signed)
