"""Takes options as they come out of a YAML or JSON file."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from numbers import Real
from typing import Any, TypeVar

from nesterov import schedules
from nesterov.rules import Rule
from nesterov.rules.keywords import Keyword

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])

_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
"""PyYAML reads `1e-3` as text, since YAML 1.1 wants `1.0e-3`."""


def as_meant(name: str, value: Any, rule: Rule) -> Any:
    """The number or the schedule that a file's value stands for. Any other value stays as it is."""
    if _is_list(value) and any(isinstance(member, str) for member in value):
        value = tuple(map(_number_if_scientific, value))
    elif isinstance(value, Mapping):
        value = {key: _number_if_scientific(member) for key, member in value.items()}
    elif name == "state_dtype" and isinstance(value, str):
        value = value.removeprefix("torch.")
    takes_schedule = name in rule.keywords and rule.keywords[name].kind == "function"
    if takes_schedule and isinstance(value, str | Sequence | Mapping):
        try:
            return schedules.by_name(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    return _number_if_scientific(value)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _number_if_scientific(value: Any) -> Any:
    return float(value) if isinstance(value, str) and _SCIENTIFIC.fullmatch(value) else value


def configurable(constructor: _Constructor) -> _Constructor:
    """Checks types before torch does, which names no option, and which takes the text "false" for True."""
    _, _, *parameters = inspect.signature(constructor).parameters.values()
    keywords = {parameter.name: Keyword.of(parameter) for parameter in parameters}
    positional = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]

    @wraps(constructor)
    def construct(self: Any, params: Any, *args: Any, **options: Any) -> None:
        def read(name: str, value: Any) -> Any:
            value = as_meant(name, value, self._rule)
            return _checked(keywords[name], value) if name in keywords else value

        by_position = *map(read, positional, args), *args[len(positional) :]
        constructor(self, params, *by_position, **{name: read(name, value) for name, value in options.items()})

    return construct  # type: ignore[return-value]


def _checked(keyword: Keyword, value: Any) -> Any:
    """Tensors and arrays come from no file, and torch has its own words for them."""
    is_unset_switch = keyword.kind == "switch" and value is None
    if keyword.kind == "any" or is_unset_switch or hasattr(value, "shape"):
        return value
    if keyword.kind == "numbers" and _is_list(value) and not any(isinstance(member, str | None) for member in value):
        if keyword.name == "betas" and len(value) < len(keyword.ranges):  # torch would raise IndexError
            raise ValueError(f"betas must be {len(keyword.ranges)} numbers, not {value!r}")
        is_from_file = not isinstance(value, tuple) and all(isinstance(member, Real) for member in value)
        return [*map(float, value)] if is_from_file else value  # torch refuses the whole number in [0, 0.99]
    if keyword.kind == "number" and value is True:  # False may well mean 0, as it does to torch
        raise TypeError(f"{keyword.name} must be a number, not True")
    keyword.check_type(value)
    return value
