"""Which arrays an optimizer keeps beside a weight, and in what precision."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from nesterov.rules import Moment, Scalar

from .formula import Formula
from .nodes import ITEM_SIZES, Operand, Scope
from .storage import scale_name, working_dtype
from .tracing import outline

MIN_QUANTIZED = 4096
"""Smaller tensors, which are mostly biases and norms, keep float32 state under `state_dtype="int8"`."""

STATE_DTYPES = ("float64", "float32", "bfloat16", "int8")


class Counting(Enum):
    """When `step` is kept. torch's SGD and Muon keep none, and their state has exactly torch's keys where it can."""

    ALWAYS = auto()
    IF_READ = auto()
    UNTIL_BEGUN = auto()  # the rule only asks whether this is the first step, so the count is dropped after that


@dataclass(frozen=True)
class Buffers:
    formula: Formula
    state_dtype: str | None = None
    stochastic: bool = True
    corrected: bool = False
    averaged: bool = False
    counting: Counting = Counting.ALWAYS
    step_dtype: str = "float64"  # float32 stops counting at 2^24

    moments: dict[str, Moment] = field(init=False, compare=False)
    scalars: dict[str, Scalar] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        for attribute, kind in (("moments", Moment), ("scalars", Scalar)):
            state = {name: each for name, each in outline(self.formula).state.items() if isinstance(each, kind)}
            object.__setattr__(self, attribute, state)
        if self.state_dtype not in (None, *STATE_DTYPES):
            raise ValueError(f"state_dtype must be float64, float32, bfloat16 or int8, not {self.state_dtype!r}")
        if self.state_dtype == "int8" and not self.stochastic:
            raise ValueError("8-bit state stalls under rounding='nearest'; use rounding='stochastic'")
        if not self.moments and self.state_dtype:
            raise ValueError("state_dtype was given, but with these settings there is no state to store")
        for name, moment in self.moments.items():
            if self.state_dtype and 8 * ITEM_SIZES[self.state_dtype] < (bits := self._least_bits(moment)):
                raise ValueError(
                    f"state_dtype={self.state_dtype} is too coarse for {name}, which with these settings needs at "
                    f"least {bits} bits"
                )

    @property
    def always_counts(self) -> bool:
        return self.counting is Counting.ALWAYS

    @cache  # noqa: B019  (there are as few of these as there are kernels)
    def beside(self, weight_dtype: str, quantizable: bool) -> dict[str, Operand]:
        """The state of one weight, by name. Complex weights count as pairs of real ones."""
        arrays = []
        for name, moment in self.moments.items():
            arrays.append(Operand(name, self._moment_dtype(moment, weight_dtype, quantizable), Scope.ELEMENT))
            if "int8" in arrays[-1].dtype:
                arrays.append(Operand(scale_name(name), "float32", Scope.BLOCK))
        if self.corrected and weight_dtype == "bfloat16":
            arrays.append(Operand("correction", "int8", Scope.ELEMENT))

        counters = [Operand(name, f"float{each.bits}", Scope.SCALAR) for name, each in self.scalars.items()]
        if self.stochastic and min(ITEM_SIZES[dtype] for dtype in [weight_dtype, *(a.dtype for a in arrays)]) < 4:
            counters.insert(0, Operand("step", "float64", Scope.SCALAR))  # it seeds the rounding, so it must go on
        elif self.always_counts or (self.counting is Counting.IF_READ and outline(self.formula).reads_step):
            counters.insert(0, Operand("step", self.step_dtype, Scope.SCALAR))
        if self.averaged:  # an average moves too little per step for 16 bits
            arrays.append(Operand("ema", working_dtype(weight_dtype), Scope.ELEMENT))
            counters.append(Operand("ema_weight", "float64", Scope.SCALAR))
        return {operand.name: operand for operand in (*counters, *arrays)}

    def _least_bits(self, moment: Moment) -> int:
        return 32 if moment.slow and not self.stochastic else moment.min_bits

    def _moment_dtype(self, moment: Moment, weight_dtype: str, quantizable: bool) -> str:
        if self.state_dtype == "int8":
            return ("int8" if moment.signed else "uint8") if quantizable else "float32"
        if self.state_dtype:
            return self.state_dtype
        # Squared gradients underflow float16.
        if weight_dtype == "float16" or 8 * ITEM_SIZES[weight_dtype] < self._least_bits(moment):
            return "float32"
        return weight_dtype
