"""The stored formats: how each is read into working precision and rounded back.

`noise` is uniform random bits. Added below the last kept bit before truncation, it rounds up with a
probability equal to the remainder, so the stored value is right on average. With `None`, it is the nearest.
"""

import math
from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import TypeAlias

from nesterov.rules import Array

from .dither import top_bits
from .values import astype, bitcast, block_max, isnan, maximum, minimum, operation, spread, usually, where

Stored: TypeAlias = Mapping[str, Array]

_TWO, _SIGN, _EXPONENT = 0x40000000, -(2**31), 0x7F800000  # float32 bit patterns


def scale_name(name: str) -> str:
    return name + "_scale"


def working_dtype(stored_dtype: str) -> str:
    return "float64" if stored_dtype == "float64" else "float32"


def read_weight(stored: Stored) -> Array:
    weight = astype(stored["weight"], working_dtype(stored["weight"].dtype))
    return _join(weight, stored["correction"]) if "correction" in stored else weight


def write_weight(weight: Array, stored: Stored, noise: Array | None) -> dict[str, Array]:
    if stored["weight"].dtype == "bfloat16":
        # Noise could carry out of a NaN's payload and leave a number. A moment's NaN always gets here too.
        weight = where(isnan(weight), math.nan, weight)
    if "correction" in stored:
        upper, lower = _split(weight, noise)
        return {"weight": upper, "correction": lower}
    return {"weight": _round(weight, stored["weight"].dtype, noise)}


def read_moment(name: str, stored: Stored, dtype: str) -> Array:
    value = stored[name]
    if scale_name(name) in stored:
        value = _dequantize(value, stored[scale_name(name)])
    return astype(value, dtype)


def write_moments(moments: Mapping[str, Array], stored: Stored, noise: Array | None) -> dict[str, Array]:
    coded = {name: astype(value, "float32") for name, value in moments.items() if scale_name(name) in stored}
    new = {name: _round(value, stored[name].dtype, noise) for name, value in moments.items() if name not in coded}
    if coded:
        # An element that has blown up would take its block's scale with it. It starts afresh instead.
        limits = {name: _BLOWN_UP if stored[name].dtype == "int8" else _EXPONENT for name in coded}
        is_sound = reduce(and_, [bitcast(abs(value), "int32") < limits[name] for name, value in coded.items()])
        for name, value in coded.items():
            has_blown_up, signed = block_max(bitcast(abs(value), "int32")) >= limits[name], stored[name].dtype == "int8"
            magnitude = usually(abs(value), where(is_sound, abs(value), 0), unless=has_blown_up)
            new[name], new[scale_name(name)] = _quantize(value, magnitude, signed, noise)
    return new


def _round(x: Array, dtype: str, noise: Array | None) -> Array:
    if noise is None or dtype not in ("bfloat16", "float16"):
        return astype(x, dtype)
    x = astype(x, "float32")
    if dtype == "bfloat16":
        return _upper_half(_bits_before_cut(x, 16, noise))
    # float16 has subnormals where float32 has none, so count in its steps instead of cutting bits.
    power_of_two = bitcast(bitcast(x, "int32") & _EXPONENT, "float32")
    spacing = minimum(maximum(power_of_two, 2.0**-14), 2.0**15) * 2.0**-10
    uniform = astype(top_bits(noise, 13), "float32") * 2.0**-13  # 13 bits keep the sum below exact
    return astype(operation("floor", x / spacing + uniform) * spacing, dtype)


def _bits_before_cut(x: Array, cut: int, noise: Array | None) -> Array:
    """The bits of a float32, such that dropping the last `cut` of them rounds it."""
    return bitcast(x, "int32") + (1 << (cut - 1) if noise is None else top_bits(noise, cut))


def _upper_half(bits: Array) -> Array:
    return bitcast(astype(bits >> 16, "int16"), "bfloat16")


# A corrected weight is a float32 cut to 24 bits: the nearest bfloat16, and a signed byte of remainder.


def _split(weight: Array, noise: Array | None) -> tuple[Array, Array]:
    bits = _bits_before_cut(weight, 8, noise)
    return _upper_half(bits + 0x8000), astype(bits >> 8, "int8")


def _join(upper: Array, lower: Array) -> Array:
    # A weight that the user has set to zero or infinity has no remainder. No other number equals its double.
    remainder = where(upper + upper != upper, astype(lower, "int32") << 8, 0)
    return bitcast(bitcast(upper, "int32") + remainder, "float32")


# An 8-bit code is the float32 `2 + |x| / scale` cut to three bits of mantissa. The exponent takes five bits,
# or four beside a sign. Steps are 6 to 12% of the value, and zero is exact.

_CUT = 20
_MIN_PEAK = 0x12800000  # 2^-90, which keeps a scale and its reciprocal normal
_HEADROOM = 1 + 2.0**-20  # so that rounding errors cannot carry a block's peak past the top code
_BLOWN_UP = 0x5F000000  # 2^63; the square of a larger gradient is beyond float32


def _quantize(x: Array, magnitude: Array, signed: bool, noise: Array | None) -> tuple[Array, Array]:
    top = 1.875 * 2.0 ** (16 if signed else 32) - 2
    peak = maximum(block_max(bitcast(magnitude, "int32")), _MIN_PEAK)
    scale = bitcast(peak, "float32") * (_HEADROOM / top)
    shifted = magnitude * spread(1 / scale, x) + 2
    bits = _bits_before_cut(shifted, _CUT, noise)
    if signed:
        return astype(((bits << 4) | (bitcast(x, "int32") & _SIGN)) >> 24, "int8"), scale
    bits = maximum(bits, _TWO + (1 << _CUT))  # a denominator never rounds to zero
    return astype(bits >> _CUT, "uint8"), scale


def _dequantize(codes: Array, scale: Array) -> Array:
    signed, code = codes.dtype == "int8", astype(codes, "int32")
    shifted = bitcast(((code & 0x7F if signed else code) << _CUT) | _TWO, "float32")
    magnitude = shifted * spread(scale, codes) - spread(2 * scale, codes)
    return bitcast(bitcast(magnitude, "int32") | (code & _SIGN), "float32") if signed else magnitude
