"""exp, log, tanh and powers as vector arithmetic. LLVM would call the C library once for each element."""

import math
from collections.abc import Callable

from nesterov.rules import Array

from .. import lowering
from ..nodes import Node, rewritten
from ..values import Value, astype, bitcast, isnan, maximum, minimum, operation, where

_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_MANTISSA_BITS, _BIAS = 23, 127
_ROOT_OF_HALF = 0x3F3504F3


def lowered(original: Node) -> Node:
    """A rewrite for `Pass.rewritten`. float64 and per-tensor values are left to the C library."""
    if original.op == "either":
        return original.args[1]
    if original.op in _FUNCTIONS and original.dtype == "float32" and original.varies:
        spelt: Node = _FUNCTIONS[original.op](*map(Value, original.args)).node
        return rewritten([spelt], lowering.lowered)[spelt]
    return lowering.lowered(original)


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    total: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _exp(x: Array) -> Array:
    """2^n · e^r, for the whole n that leaves the smallest r."""
    x = minimum(maximum(x, -105), 89)
    n = operation("floor", x * (1 / math.log(2)) + 0.5)
    rest = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    whole = astype(where(isnan(n), 0, n), "int32")
    # In two factors, since 2^n itself may lie beyond float32.
    first, second = (bitcast((part + _BIAS) << _MANTISSA_BITS, "float32") for part in (whole >> 1, (whole + 1) >> 1))
    return _polynomial(rest, [1 / math.factorial(k) for k in range(8)]) * first * second


def _log(x: Array) -> Array:
    """n · ln 2 + 2 · artanh((m − 1) / (m + 1)), where x = 2^n · m and m lies between √½ and √2."""
    is_subnormal = x < 2.0**-126
    bits = bitcast(where(is_subnormal, x * 2.0**24, x), "int32")
    n = (bits - _ROOT_OF_HALF) >> _MANTISSA_BITS
    m = bitcast(bits - (n << _MANTISSA_BITS), "float32")
    s = (m - 1) / (m + 1)
    exponent = astype(n, "float32") - where(is_subnormal, 24, 0)
    result = exponent * math.log(2) + s * _polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)])
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "exp": _exp,
    "log": _log,
    "tanh": lambda x: lowering.tanh(x, _exp),
    "pow": lambda base, exponent: lowering.power(base, exponent, _exp, _log),
}
