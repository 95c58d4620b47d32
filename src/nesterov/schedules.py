"""Momentum schedules: functions from the step t = 1, 2, ... to the momentum μ_t.

Any such function serves as `momentum_schedule=`. The ones built here are compiled into the step, so they
run on a GPU or under `jax.jit`, and a checkpoint stores them as plain data.

Examples:
    >>> [sutskever(0.8)(t) for t in (1, 250, 500)]
    [0.5, 0.75, 0.8]
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

__all__ = ["Schedule", "by_name", "constant", "sutskever", "warmup"]

TORCH_DECAY = 4e-3


def warmup_momentum(t: Any, momentum: Any, decay: Any) -> Any:
    return momentum * (1 - 0.5 * 0.96 ** (t * decay))


def _sutskever_momentum(t: Any, momentum: float, period: float) -> Any:
    rising = 1 - 0.5 / (t // period + 1)
    excess = rising - momentum
    return rising - (excess + abs(excess)) / 2  # the minimum of the two, for every kind of array


FORMULAS: dict[str, Callable[..., Any]] = {
    "constant": lambda t, momentum: momentum + 0 * t,
    "warmup": warmup_momentum,
    "sutskever": _sutskever_momentum,
}


@dataclass(frozen=True)
class Schedule:
    """A named formula and its arguments, of which the first is the final momentum."""

    name: str
    arguments: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.name not in FORMULAS:
            raise ValueError(f"unknown momentum schedule {self.name!r}; choose from {', '.join(FORMULAS)}")
        object.__setattr__(self, "arguments", tuple(map(float, self.arguments)))
        if len(self.arguments) != (count := FORMULAS[self.name].__code__.co_argcount - 1):
            raise ValueError(f"the {self.name} schedule takes {count} arguments, not {self.arguments}")
        momentum, *pace = self.arguments
        if not 0 <= momentum < 1:
            raise ValueError(f"a schedule's momentum must lie in [0, 1), not {momentum}")
        if not all(number > 0 for number in pace):
            raise ValueError(f"the {self.name} schedule needs a positive decay or period, not {pace[0]}")

    def __call__(self, t: Any) -> Any:
        return FORMULAS[self.name](t, *self.arguments)


def constant(momentum: float) -> Schedule:
    """μ_t = momentum."""
    return Schedule("constant", (momentum,))


def warmup(momentum: float = 0.9, decay: float = TORCH_DECAY) -> Schedule:
    """μ_t = momentum · (1 − ½ · 0.96^(decay · t)). torch's NAdam has decay 0.004, and Keras's has 1."""
    return Schedule("warmup", (momentum, decay))


def sutskever(max_momentum: float = 0.99, period: int = 250) -> Schedule:
    """μ_t = min(max_momentum, 1 − 1 / (2 · (⌊t / period⌋ + 1))), after Sutskever et al. (2013)."""
    return Schedule("sutskever", (max_momentum, period))


def by_name(description: str | Sequence[Any] | Mapping[str, Any]) -> Schedule:
    """A schedule as a configuration file gives it: a name alone, or with arguments by position or by keyword.

    Examples:
        >>> by_name("sutskever") == by_name(["sutskever", 0.99]) == by_name({"name": "sutskever", "period": 250})
        True
    """
    keywords = dict(description) if isinstance(description, Mapping) else {}
    listed: list[Any] = [description] if isinstance(description, str) else [*description]
    name, *args = [keywords.pop("name", None)] if keywords or not listed else listed
    makers: dict[Any, Callable[..., Schedule]] = {"constant": constant, "warmup": warmup, "sutskever": sutskever}
    if not isinstance(name, str) or name not in makers:
        raise ValueError(f"{description!r} names no schedule; choose from {', '.join(makers)}")
    for argument, value in inspect.signature(makers[name]).bind(*args, **keywords).arguments.items():
        if not isinstance(value, Real):
            raise TypeError(f"the {argument} of the {name} schedule must be a number, not {value!r}")
    return makers[name](*args, **keywords)
