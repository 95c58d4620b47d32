"""The stored formats: how each is read into working precision and rounded back.

`noise` is 16 uniform bits per element. Added below the last kept bit before truncation, it rounds up with a
probability equal to the remainder, so the stored value is right on average.
"""

from typing import Any

from nesterov.rules import Array, Moment, State

from .dither import HALF, Dither

_NAN, _ONE, _SIGN, _EXPONENT = 0x7FC00000, 0x3F800000, -(2**31), 0x7F800000  # float32 bit patterns


def scale_name(name: str) -> str:
    return name + "_scale"


def read_weight(xp: Any, stored: State) -> Array:
    weight = stored["weight"]
    weight = xp.astype(weight, xp.float64 if weight.dtype == xp.float64 else xp.float32)
    return _join(xp, weight, stored["correction"]) if "correction" in stored else weight


def write_weight(xp: Any, weight: Array, stored: State, dither: Dither | None) -> dict[str, Array]:
    if "correction" in stored:
        upper, lower = _split(xp, weight, dither.draw() if dither else HALF)
        return {"weight": upper, "correction": lower}
    return {"weight": _round(xp, weight, stored["weight"].dtype, dither)}


def read_moment(xp: Any, name: str, stored: State, dtype: Any) -> Array:
    value = stored[name]
    if scale_name(name) in stored:
        value = _dequantize(xp, value, stored[scale_name(name)])
    return xp.astype(value, dtype)


def write_moment(xp: Any, moment: Moment, value: Array, dtype: Any, dither: Dither | None) -> dict[str, Array]:
    if dtype in (xp.int8, xp.uint8):
        noise = dither.draw() if dither else HALF
        codes, scale = _quantize(xp, xp.astype(value, xp.float32), moment.signed, noise)
        return {moment.name: codes, scale_name(moment.name): scale}
    return {moment.name: _round(xp, value, dtype, dither)}


def _round(xp: Any, x: Array, dtype: Any, dither: Dither | None) -> Array:
    if dither is None or dtype not in (xp.bfloat16, xp.float16):
        return xp.astype(x, dtype)
    x, noise = xp.astype(x, xp.float32), dither.draw()
    if dtype == xp.bfloat16:
        return _upper_half(xp, _bits_plus(xp, x, noise))
    # float16 has subnormals where float32 has none, so count in its steps instead of cutting bits.
    power_of_two = xp.bitcast(xp.bitcast(x, xp.int32) & _EXPONENT, xp.float32)
    spacing = xp.minimum(xp.maximum(power_of_two, 2.0**-14), 2.0**15) * 2.0**-10
    uniform = xp.astype(noise >> 3, xp.float32) * 2.0**-13  # 13 bits keep the sum below exact
    return xp.astype(xp.floor(x / spacing + uniform) * spacing, dtype)


def _bits_plus(xp: Any, x: Array, addend: Array) -> Array:
    # A carry out of a NaN's payload would turn it into a number.
    return xp.where(xp.isnan(x), _NAN, xp.bitcast(x, xp.int32) + addend)


def _upper_half(xp: Any, bits: Array) -> Array:
    return xp.bitcast(xp.astype(bits >> 16, xp.int16), xp.bfloat16)


# A corrected weight is a float32 cut to 24 bits: the nearest bfloat16, and a signed byte of remainder.


def _split(xp: Any, weight: Array, noise: Array) -> tuple[Array, Array]:
    bits = _bits_plus(xp, weight, noise >> 8)
    return _upper_half(xp, bits + HALF), xp.astype(bits >> 8, xp.int8)


def _join(xp: Any, upper: Array, lower: Array) -> Array:
    joined = xp.bitcast(xp.bitcast(upper, xp.int32) + (xp.astype(lower, xp.int32) << 8), xp.float32)
    return xp.where(abs(upper) > 0, joined, upper)  # a weight that the user has zeroed cannot borrow


# An 8-bit code is the float32 `1 + |x| / scale` cut to three bits of mantissa. The exponent takes five bits,
# or four beside a sign. Steps are 6 to 12% of the value, and zero is exact.

_CUT = 20
_MIN_PEAK = 0x12800000  # 2^-90, which keeps a scale and its reciprocal normal


def _quantize(xp: Any, x: Array, signed: bool, noise: Array) -> tuple[Array, Array]:
    top_code, top_value = (127, 1.875 * 2**15 - 1) if signed else (255, 1.875 * 2**31 - 1)
    magnitude = abs(x)
    peak = xp.maximum(xp.block_max(xp.bitcast(magnitude, xp.int32)), _MIN_PEAK)  # as integers, NaN is largest
    scale = xp.bitcast(peak, xp.float32) * (1 / top_value)
    shifted = magnitude * xp.spread(1 / scale, x) + 1
    code = xp.minimum((xp.bitcast(shifted, xp.int32) + ((noise << 4) - _ONE)) >> _CUT, top_code)
    if signed:
        return xp.astype(code | ((xp.bitcast(x, xp.int32) >> 24) & 0x80), xp.int8), scale
    return xp.astype(xp.maximum(code, 1), xp.uint8), scale  # a denominator never rounds to zero


def _dequantize(xp: Any, codes: Array, scale: Array) -> Array:
    signed, code = codes.dtype == xp.int8, xp.astype(codes, xp.int32)
    shifted = xp.bitcast(((code & 0x7F if signed else code) << _CUT) + _ONE, xp.float32)
    magnitude = (shifted - 1) * xp.spread(scale, codes)
    return xp.bitcast(xp.bitcast(magnitude, xp.int32) | (code & _SIGN), xp.float32) if signed else magnitude
