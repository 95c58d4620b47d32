"""Options to search, other than the rate: `weight_decay=(0.001, 0.1)`, or `betas=(0.9, (0.95, 0.999))`."""

import inspect
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from nesterov.lab.errors import LabError


@dataclass(frozen=True)
class Range:
    """Searched on a log scale, of 1 − x for a number like a momentum, or on a linear one if it reaches zero."""

    low: float
    high: float

    def at(self, share: float) -> float:
        """The value that lies this share of the way up, to three digits."""
        start, end = self._scaled(self.low), self._scaled(self.high)
        scaled = start + share * (end - start)
        size = float(f"{math.exp(scaled) if self.low > 0 else scaled:.3g}")
        value = min(max(round(1 - size, 12) if self._nears_one else size, self.low), self.high)
        return round(value) if self._is_whole else value

    def share(self, value: float) -> float:
        start, end = self._scaled(self.low), self._scaled(self.high)
        return (self._scaled(value) - start) / (end - start)

    def _scaled(self, value: float) -> float:
        return math.log(1 - value if self._nears_one else value) if self.low > 0 else value

    @property
    def _nears_one(self) -> bool:
        return self.low >= 0.5 and self.high < 1

    @property
    def _is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int) and self.low >= 1


def find_ranges(optimizer: type, options: dict[str, Any]) -> dict[str, Range]:
    """By the option's name, or for a part of a tuple by a name such as `betas[1]`."""
    pairs = {}
    for name, value in options.items():
        if _is_two_numbers(value) and not _takes_tuple(optimizer, name):
            pairs[name] = value
        elif isinstance(value, tuple | list) and _takes_tuple(optimizer, name):
            pairs |= {f"{name}[{place}]": part for place, part in enumerate(value) if _is_two_numbers(part)}
    for name, (low, high) in pairs.items():
        if not -math.inf < low < high < math.inf:
            raise LabError(f"a range for {name} must be two finite numbers (low, high), not {(low, high)}")
    return {name: Range(*pair) for name, pair in pairs.items()}


def filled(options: dict[str, Any], chosen: dict[str, float]) -> dict[str, Any]:
    """The options with a chosen number in place of each range."""
    result = {name: chosen.get(name, value) for name, value in options.items()}
    for name in {key.partition("[")[0] for key in chosen if "[" in key}:
        result[name] = tuple(chosen.get(f"{name}[{place}]", part) for place, part in enumerate(options[name]))
    return result


@cache
def defaults_of(optimizer: type) -> dict[str, Any]:
    """A class that passes keywords on shows their defaults only once it is built."""
    defaults = {name: each.default for name, each in inspect.signature(optimizer).parameters.items()}
    with suppress(Exception):
        return dict(optimizer([torch.zeros(1, 1, requires_grad=True)], lr=1e-3).defaults | defaults)
    return defaults


def _takes_tuple(optimizer: type, name: str) -> bool:
    parameter = inspect.signature(optimizer).parameters.get(name)
    annotation = str(parameter.annotation).lower() if parameter else ""
    return name == "betas" or "tuple" in annotation or isinstance(defaults_of(optimizer).get(name), tuple | list)


def _is_two_numbers(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(type(part) in (int, float) for part in value)
