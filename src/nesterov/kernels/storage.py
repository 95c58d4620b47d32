"""The stored formats: how each is read into working precision and rounded back.

`noise` is uniform random bits. Added below the last kept bit before truncation, it rounds up with a
probability equal to the remainder, so the stored value is right on average. With `None`, it is the nearest.
"""

import math
from typing import Any

from nesterov.rules import Array, Moment, State

from .dither import top_bits

_TWO, _SIGN, _EXPONENT = 0x40000000, -(2**31), 0x7F800000  # float32 bit patterns


def scale_name(name: str) -> str:
    return name + "_scale"


def read_weight(xp: Any, stored: State) -> Array:
    weight = stored["weight"]
    weight = xp.astype(weight, xp.float64 if weight.dtype == xp.float64 else xp.float32)
    return _join(xp, weight, stored["correction"]) if "correction" in stored else weight


def write_weight(xp: Any, weight: Array, stored: State, noise: Array | None) -> dict[str, Array]:
    if stored["weight"].dtype == xp.bfloat16:
        # Noise could carry out of a NaN's payload and leave a number. A moment's NaN always gets here too.
        weight = xp.where(xp.isnan(weight), math.nan, weight)
    if "correction" in stored:
        upper, lower = _split(xp, weight, noise)
        return {"weight": upper, "correction": lower}
    return {"weight": _round(xp, weight, stored["weight"].dtype, noise)}


def read_moment(xp: Any, name: str, stored: State, dtype: Any) -> Array:
    value = stored[name]
    if scale_name(name) in stored:
        value = _dequantize(xp, value, stored[scale_name(name)])
    return xp.astype(value, dtype)


def write_moment(xp: Any, moment: Moment, value: Array, dtype: Any, noise: Array | None) -> dict[str, Array]:
    if dtype in (xp.int8, xp.uint8):
        codes, scale = _quantize(xp, xp.astype(value, xp.float32), moment.signed, noise)
        return {moment.name: codes, scale_name(moment.name): scale}
    return {moment.name: _round(xp, value, dtype, noise)}


def _round(xp: Any, x: Array, dtype: Any, noise: Array | None) -> Array:
    if noise is None or dtype not in (xp.bfloat16, xp.float16):
        return xp.astype(x, dtype)
    x = xp.astype(x, xp.float32)
    if dtype == xp.bfloat16:
        return _upper_half(xp, _bits_before_cut(xp, x, 16, noise))
    # float16 has subnormals where float32 has none, so count in its steps instead of cutting bits.
    power_of_two = xp.bitcast(xp.bitcast(x, xp.int32) & _EXPONENT, xp.float32)
    spacing = xp.minimum(xp.maximum(power_of_two, 2.0**-14), 2.0**15) * 2.0**-10
    uniform = xp.astype(top_bits(noise, 13), xp.float32) * 2.0**-13  # 13 bits keep the sum below exact
    return xp.astype(xp.floor(x / spacing + uniform) * spacing, dtype)


def _bits_before_cut(xp: Any, x: Array, cut: int, noise: Array | None) -> Array:
    """The bits of a float32, such that dropping the last `cut` of them rounds it."""
    return xp.bitcast(x, xp.int32) + (1 << (cut - 1) if noise is None else top_bits(noise, cut))


def _upper_half(xp: Any, bits: Array) -> Array:
    return xp.bitcast(xp.astype(bits >> 16, xp.int16), xp.bfloat16)


# A corrected weight is a float32 cut to 24 bits: the nearest bfloat16, and a signed byte of remainder.


def _split(xp: Any, weight: Array, noise: Array | None) -> tuple[Array, Array]:
    bits = _bits_before_cut(xp, weight, 8, noise)
    return _upper_half(xp, bits + 0x8000), xp.astype(bits >> 8, xp.int8)


def _join(xp: Any, upper: Array, lower: Array) -> Array:
    joined = xp.bitcast(xp.bitcast(upper, xp.int32) + (xp.astype(lower, xp.int32) << 8), xp.float32)
    return xp.where(abs(upper) > 0, joined, upper)  # a weight that the user has zeroed cannot borrow


# An 8-bit code is the float32 `2 + |x| / scale` cut to three bits of mantissa. The exponent takes five bits,
# or four beside a sign. Steps are 6 to 12% of the value, and zero is exact.

_CUT = 20
_MIN_PEAK = 0x12800000  # 2^-90, which keeps a scale and its reciprocal normal
_HEADROOM = 1 + 2.0**-20  # so that rounding errors cannot carry a block's peak past the top code


def _quantize(xp: Any, x: Array, signed: bool, noise: Array | None) -> tuple[Array, Array]:
    magnitude = abs(x) if signed else x
    top = 1.875 * 2.0 ** (16 if signed else 32) - 2
    peak = xp.maximum(xp.block_max(xp.bitcast(magnitude, xp.int32)), _MIN_PEAK)
    scale = xp.bitcast(peak, xp.float32) * (_HEADROOM / top)
    shifted = magnitude * xp.spread(1 / scale, x) + 2
    bits = _bits_before_cut(xp, shifted, _CUT, noise)
    if signed:
        return xp.astype(((bits << 4) | (xp.bitcast(x, xp.int32) & _SIGN)) >> 24, xp.int8), scale
    bits = xp.maximum(bits, _TWO + (1 << _CUT))  # a denominator never rounds to zero
    return xp.astype(bits >> _CUT, xp.uint8), scale


def _dequantize(xp: Any, codes: Array, scale: Array) -> Array:
    signed, code = codes.dtype == xp.int8, xp.astype(codes, xp.int32)
    shifted = xp.bitcast(((code & 0x7F if signed else code) << _CUT) | _TWO, xp.float32)
    magnitude = shifted * xp.spread(scale, codes) - xp.spread(2 * scale, codes)
    return xp.bitcast(xp.bitcast(magnitude, xp.int32) | (code & _SIGN), xp.float32) if signed else magnitude
