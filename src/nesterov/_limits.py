"""Range checks for front ends whose hosts make none. Keywords carry the host's names for the numbers."""

from numbers import Real
from typing import Any


def require_non_negative(**numbers: Any) -> None:
    _require_below(float("inf"), numbers)


def require_below_one(**numbers: Any) -> None:
    _require_below(1, numbers)


def require_schedule(momentum_schedule: Any, hint: str = "") -> None:
    if momentum_schedule is not None and not callable(momentum_schedule):
        raise TypeError(f"momentum_schedule must be a function of the step, not {momentum_schedule!r}{hint}")


def _require_below(limit: float, numbers: dict[str, Any]) -> None:
    for name, number in numbers.items():
        if isinstance(number, Real) and not 0 <= float(number) < limit:  # a traced array has no value yet
            raise ValueError(f"{name} must lie in [0, {limit}), not {number}")
