"""Which arrays an optimizer keeps beside a weight, and in what precision."""

from dataclasses import dataclass
from typing import NamedTuple

from nesterov.rules import Moment, Rule

from .graph import ITEM_SIZES, Scope
from .storage import scale_name

MIN_QUANTIZED = 4096
"""Smaller tensors, which are mostly biases and norms, keep float32 state under `state_dtype="int8"`."""


class Buffer(NamedTuple):
    dtype: str
    scope: Scope


@dataclass(frozen=True)
class Buffers:
    rule: Rule
    state_dtype: str | None = None
    stochastic: bool = True
    corrected: bool = False
    averaged: bool = False
    always_count: bool = False

    def __post_init__(self) -> None:
        if self.state_dtype not in (None, "float64", "float32", "bfloat16", "int8"):
            raise ValueError(f"state_dtype must be float64, float32, bfloat16 or int8, not {self.state_dtype}")
        if self.state_dtype == "int8" and not self.stochastic:
            raise ValueError("8-bit state stalls under rounding='nearest'; use rounding='stochastic'")
        if self.state_dtype and not self.rule.moments:
            raise ValueError("state_dtype was given, but without momentum there is no state")
        for moment in self.rule.moments:
            if self.state_dtype and 8 * ITEM_SIZES[self.state_dtype] < moment.min_bits:
                raise ValueError(
                    f"state_dtype={self.state_dtype} is too coarse for {moment.name}, which needs at least "
                    f"{moment.min_bits} bits; choose a wider one, or turn off amsgrad or centered"
                )

    def beside(self, weight_dtype: str, quantizable: bool) -> dict[str, Buffer]:
        """The state of one weight, by name. Complex weights count as pairs of real ones."""
        arrays = {}
        for moment in self.rule.moments:
            dtype = self._moment_dtype(moment, weight_dtype, quantizable)
            arrays[moment.name] = Buffer(dtype, Scope.ELEMENT)
            if "int8" in dtype:
                arrays[scale_name(moment.name)] = Buffer("float32", Scope.BLOCK)
        if self.corrected and weight_dtype == "bfloat16":
            arrays["correction"] = Buffer("int8", Scope.ELEMENT)
        if self.averaged:  # an average moves too little per step for 16 bits
            arrays["ema"] = Buffer("float64" if weight_dtype == "float64" else "float32", Scope.ELEMENT)

        rule, counters = self.rule, {}
        narrow = any(ITEM_SIZES[dtype] < 4 for dtype in [weight_dtype, *[b.dtype for b in arrays.values()]])
        if rule.counts_steps or rule.scheduled or self.always_count or (narrow and self.stochastic):
            counters["step"] = Buffer("float32", Scope.SCALAR)
        if rule.tracks_product:  # torch keeps its own in float32, and results follow that rounding
            counters["mu_product"] = Buffer("float32" if rule.variant == "torch" else "float64", Scope.SCALAR)
        return {**counters, **arrays}

    def _moment_dtype(self, moment: Moment, weight_dtype: str, quantizable: bool) -> str:
        if self.state_dtype == "int8":
            return ("int8" if moment.signed else "uint8") if quantizable else "float32"
        if self.state_dtype:
            return self.state_dtype
        # Squared gradients underflow float16.
        if weight_dtype == "float16" or 8 * ITEM_SIZES[weight_dtype] < moment.min_bits:
            return "float32"
        return weight_dtype
