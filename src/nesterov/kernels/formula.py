"""Parts a rule's keywords into those that are compiled in, and those that may change at any step."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from nesterov.rules import Rule
from nesterov.schedules import Schedule

from .nodes import Operand, Scope


class Given(Enum):
    """Stands for a keyword's value that is not compiled in."""

    NUMBER = "a number"
    FUNCTION = "a function"


class Numbers(NamedTuple):
    """Stands for several numbers: a tuple, or the arguments of a schedule from `nesterov.schedules`."""

    length: int
    schedule: str | None = None


@dataclass(frozen=True)
class Formula:
    """A rule with its options fixed. What is left open are its settings, and the functions that it was given."""

    rule: Rule
    options: tuple[Any, ...]  # one for each keyword

    def settings(self) -> list[Operand]:
        """An operand for each of its numbers, in the order in which `split` gives them."""
        pairs = zip(self.rule.keywords, self.options, strict=True)
        return [setting(label) for name, option in pairs for label in labels_of(name, option)]


def setting(label: str) -> Operand:
    return Operand(f"rule.{label}", "float64", Scope.SETTING)


def labels_of(name: str, option: Any) -> list[str]:
    if isinstance(option, Numbers):
        return [f"{name}[{place}]" for place in range(option.length)]
    return [name] if option is Given.NUMBER else []


def split(rule: Rule, given: Mapping[str, Any]) -> tuple[Formula, list[Any], dict[str, Any]]:
    """Part a rule's keywords into what is compiled in, its numbers and its functions."""
    options: list[Any] = []
    numbers: list[Any] = []
    functions = {}
    for name, keyword in rule.keywords.items():
        value = given.get(name, keyword.default)
        if value is None or isinstance(value, str):
            options.append(value)
        elif keyword.kind == "switch" or (keyword.kind == "any" and isinstance(value, bool | np.bool_)):
            options.append(bool(value))
        elif keyword.kind == "numbers":
            options.append(Numbers(len(value)))
            numbers += [*value]
        elif isinstance(value, Schedule):
            options.append(Numbers(len(value.arguments), value.name))
            numbers += value.arguments
        elif callable(value):
            options.append(Given.FUNCTION)
            functions[name] = value
        else:
            options.append(Given.NUMBER)
            numbers.append(value)
    return Formula(rule, tuple(options)), numbers, functions
