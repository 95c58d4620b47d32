"""A rule's keywords: what kind of value each takes, and within what range."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import numpy as np


@dataclass(frozen=True)
class Range:
    """The valid values of a hyperparameter, as in `power: Annotated[float, Range(1, 2)] = 1.5`."""

    low: float = -math.inf
    high: float = math.inf
    excludes_low: bool = False
    excludes_high: bool = False

    def __contains__(self, number: float) -> bool:
        return self.low <= number <= self.high and not self.excludes(number)

    def excludes(self, number: float) -> bool:
        """Whether this is an end that is left out, which is where a formula divides by zero."""
        return (self.excludes_low and number == self.low) or (self.excludes_high and number == self.high)

    def __str__(self) -> str:
        return f"{'(' if self.excludes_low else '['}{self.low:g}, {self.high:g}{')' if self.excludes_high else ']'}"


NonNegative: TypeAlias = Annotated[float, Range(0, excludes_high=True)]
"""A number in [0, ∞)."""

Positive: TypeAlias = Annotated[float, Range(0, excludes_low=True, excludes_high=True)]
"""A number in (0, ∞)."""

Fraction: TypeAlias = Annotated[float, Range(0, 1)]
"""A number in [0, 1]."""

BelowOne: TypeAlias = Annotated[float, Range(0, 1, excludes_high=True)]
"""A number in [0, 1), such as the decay of a mean that is corrected for bias."""

OfStep: TypeAlias = Annotated[Callable[[Any], Any], Range(0, 1, excludes_high=True)]
"""A function from the step t = 1, 2, ... to a number in [0, 1), such as a momentum schedule."""


@dataclass(frozen=True)
class Keyword:
    """What a keyword's default and annotation say of it."""

    name: str
    default: Any
    kind: Literal["number", "numbers", "switch", "choice", "function", "any"]
    ranges: tuple[Range, ...]  # one for each of its numbers
    choices: tuple[str, ...]
    optional: bool

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> "Keyword":
        default, hints = parameter.default, [*_parts(parameter.annotation)]
        kinds = {get_origin(hint) or hint for hint in hints if not isinstance(hint, Range)}
        ranges = tuple(hint for hint in hints if isinstance(hint, Range))
        choices = tuple(choice for hint in hints if get_origin(hint) is Literal for choice in get_args(hint))
        kind: Any = "any"
        if isinstance(default, bool) or bool in kinds:
            kind = "switch"
        elif isinstance(default, str) or choices or str in kinds:
            kind = "choice"
        elif isinstance(default, tuple | list):
            kind, ranges = "numbers", _range_of_each(hints, len(default))
        elif Callable in kinds or (callable(default) and default is not parameter.empty):
            kind = "function"
        elif isinstance(default, Real) or ranges or kinds & {float, int}:
            kind = "number"
        return cls(parameter.name, default, kind, ranges or (Range(),), choices, default is None or NoneType in kinds)

    def check(self, value: Any, *, lenient: bool = False, shown_as: Callable[[str], str] = str) -> None:
        """`lenient` leaves ranges to a host that accepts more, except where the formula would divide by zero."""
        name = shown_as(self.name)
        self.check_type(value, name)
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(self.choices)}")
        numbers = (
            {f"{self.name}[{i}]": x for i, x in enumerate(value)} if self.kind == "numbers" else {self.name: value}
        )
        for (label, number), limits in zip(numbers.items(), self.ranges, strict=False):
            # An array may be traced, or lie on a device.
            if isinstance(number, Real) and not isinstance(number, bool):
                known = float(number)
                if (limits.excludes(known) or math.isnan(known)) if lenient else known not in limits:
                    raise ValueError(f"{shown_as(label)} must lie in {limits}, not {number}")

    def check_type(self, value: Any, shown_as: str | None = None) -> None:
        if not (self.optional if value is None else self._has_type(value)):
            raise TypeError(f"{shown_as or self.name} must be {self._described()}, not {value!r}")

    def _has_type(self, value: Any) -> bool:
        match self.kind:
            case "switch":
                return isinstance(value, int | np.bool_)
            case "choice":
                return isinstance(value, str)
            case "function":
                return callable(value)
            case "number":
                return _is_number(value)
            case "numbers":
                is_sequence = hasattr(value, "__len__") and not _is_number(value) and not isinstance(value, str)
                return is_sequence and len(value) == len(self.ranges) and all(map(_is_number, value))
        return isinstance(value, str) or callable(value) or _is_number(value)

    def _described(self) -> str:
        return {
            "switch": "True or False",
            "choice": "a string",
            "function": "a function of the step" if self.ranges != (Range(),) else "a function",
            "number": "a number",
            "numbers": f"{len(self.ranges)} numbers",
            "any": "a number, a bool, a string or a function",
        }[self.kind]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (hasattr(value, "shape") and math.prod(value.shape) == 1)


def _parts(hint: Any) -> Iterator[Any]:
    """The alternatives of an annotation, and its metadata."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        for part in get_args(hint):
            yield from _parts(part)
    elif get_origin(hint) is not None or isinstance(hint, type | Range):
        yield hint


def _range_of_each(hints: list[Any], count: int) -> tuple[Range, ...]:
    members = next((get_args(hint) for hint in hints if get_origin(hint) is tuple), ())
    shared = next((hint for hint in hints if isinstance(hint, Range)), Range())
    if len(members) != count or ... in members:
        members = members[:1] * count or (float,) * count
    return tuple(next((part for part in _parts(member) if isinstance(part, Range)), shared) for member in members)
