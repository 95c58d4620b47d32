"""What a rule is: a function, the state that it keeps and the keywords that it takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Literal, TypeAlias

from .keywords import Keyword, Range

Array: TypeAlias = Any
"""A value inside a rule: one number for a whole tensor, or one for each of its elements."""

_ARGUMENTS = ("xp", "weight", "grad", "state", "t")
_TAKEN_NAMES = ("weight", "grad", "step", "ema", "ema_weight", "correction", "block_order", "block_shards")


class RuleError(TypeError):
    """A mistake in a rule. The message shows the line."""


@dataclass(frozen=True, kw_only=True)
class Moment:
    """State with the shape of the weight.

    Args:
        signed: False promises that it is never negative, which gives 8-bit storage one more bit.
        min_bits: 16 or 32 if narrower storage would bias the rule, and not just add noise.
        start: Its first value: a number, or "weight" for a copy of the weight, which always has 32 bits or more.
        slow: True if it moves by less than a narrow format's step, so that only stochastic rounding can store it there.
    """

    signed: bool = True
    min_bits: Literal[8, 16, 32] = 8
    start: float | Literal["weight"] = 0.0
    slow: bool = False

    def __post_init__(self) -> None:
        if self.min_bits not in (8, 16, 32):
            raise ValueError(f"min_bits must be 8, 16 or 32, not {self.min_bits!r}")
        if self.start != "weight" and not isinstance(self.start, int | float):
            raise ValueError(f"a moment starts from a number or from 'weight', not from {self.start!r}")
        if self.start == "weight":  # a step is far smaller than a narrow copy's error
            object.__setattr__(self, "min_bits", 32)
        if not self.signed and (self.start == "weight" or self.start < 0):
            raise ValueError(f"a moment that is never negative cannot start from {self.start!r}")


@dataclass(frozen=True, kw_only=True)
class Scalar:
    """State of one number for each weight tensor.

    Args:
        start: Its first value.
        late_start: Its first value if a change of options calls for it in the middle of a run. By default, `start`.
        limits: The values that it can reach. A checkpoint with another is refused as damaged.
        bits: The precision in which torch's front end stores and updates it.
    """

    start: float = 0.0
    late_start: float | None = None
    limits: Range | None = None
    bits: Literal[32, 64] = 64

    def __post_init__(self) -> None:
        if self.bits not in (32, 64):
            raise ValueError(f"bits must be 32 or 64, not {self.bits!r}")


Declaration: TypeAlias = Moment | Scalar


class Rule:
    """What `rule` makes of a function. Each front end's `from_rule` makes an optimizer of it."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Array], state: Mapping[str, Any]) -> None:
        self.function, self.state, self.code = function, dict(state), function.__code__
        self._validators: list[Callable[..., None]] = []
        update_wrapper(self, function)
        parameters = [*inspect.signature(function, eval_str=True).parameters.values()]
        positional, named = parameters[: len(_ARGUMENTS)], parameters[len(_ARGUMENTS) :]
        if [p.kind == p.KEYWORD_ONLY for p in parameters] != [False] * len(_ARGUMENTS) + [True] * len(named):
            found = ", ".join(map(str, positional))
            raise self._mistake(f"a rule takes ({', '.join(_ARGUMENTS)}, *, its keywords), not ({found}, ...)")
        for name, declaration in state.items():
            if name in _TAKEN_NAMES or name.endswith("_scale") or name.startswith("_"):
                raise self._mistake(f"the optimizer's own state has the name {name!r}; choose another")
            if isinstance(declaration, type) or not (isinstance(declaration, Declaration) or callable(declaration)):
                raise self._mistake(f"declare {name} as Moment() or Scalar(), not as {declaration!r}")
        self.keywords = {parameter.name: Keyword.of(parameter) for parameter in named}
        self.functions = {name for name, keyword in self.keywords.items() if keyword.kind in ("function", "any")}
        """The keywords that may be given a function."""
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}

    def _mistake(self, message: str) -> RuleError:
        return RuleError(f"{self.code.co_filename}:{self.code.co_firstlineno}: {message}")

    def extended(
        self, function: Callable[..., Array], keywords: Sequence[inspect.Parameter], state: Mapping[str, Any]
    ) -> "Rule":
        """A rule whose `function` calls this one's, and which has more keywords and more state."""
        signature = inspect.signature(self.function, eval_str=True)
        function.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *keywords])  # type: ignore[attr-defined]
        function.__name__ = self.__name__
        outer = Rule(function, {**self.state, **state})
        outer.code, outer._validators = self.code, self._validators
        return outer

    def validator(self, function: Callable[..., None]) -> Callable[..., None]:
        """Decorates a function that raises if keywords do not go together. It is given those that it names."""
        self._validators.append(function)
        return function

    def check(self, given: Mapping[str, Any], *, lenient: bool = False, shown_as: Callable[[str], str] = str) -> None:
        """Raise unless the rule can run with these keywords. `shown_as` gives a host's name for each."""
        settings = {**self.defaults, **given}
        if unknown := settings.keys() - self.keywords.keys():
            raise TypeError(f"{self.__name__} has no keyword {min(unknown)!r}; it has {', '.join(self.keywords)}")
        if missing := self.keywords.keys() - settings.keys():
            raise TypeError(f"{self.__name__} needs the keyword {min(missing)!r}")
        for name, keyword in self.keywords.items():
            keyword.check(settings[name], lenient=lenient, shown_as=shown_as)
        for validator in self._validators:
            _call_with(validator, settings)

    def declared(self, name: str, options: Mapping[str, Any]) -> Declaration:
        declaration = self.state[name]
        return _call_with(declaration, options) if callable(declaration) else declaration  # type: ignore[no-any-return]

    def __call__(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{self.__name__} is a rule; make an optimizer of it with from_rule, or call its .function")

    def __repr__(self) -> str:
        return f"<rule {self.__module__}.{self.__qualname__}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # by name, like a function


def _call_with(function: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    code = function.__code__
    return function(**{name: settings[name] for name in code.co_varnames[: code.co_argcount]})


def rule(*mistaken: Any, **state: Declaration | Callable[..., Declaration]) -> Callable[[Callable[..., Array]], Rule]:
    """Declare an update rule, and by keyword the state that it keeps. docs/rules.md describes the language.

    The function takes `(xp, weight, grad, state, t)` and its hyperparameters, and returns the amount to subtract
    from the weight. State that it does not touch is not stored. A declaration may be a function of the rule's bool
    and string keywords.

    Examples:
        >>> @rule(total=Moment(signed=False))
        ... def adagrad(xp, weight, grad, state, t, *, lr=0.01, eps=1e-10):
        ...     state.total += grad**2
        ...     return lr * grad / (xp.sqrt(state.total) + eps)
        >>> import nesterov.numpy, numpy as np
        >>> weight = np.zeros(1)
        >>> nesterov.numpy.from_rule(adagrad)(weight, lr=0.5).step(np.ones(1))
        >>> weight
        array([-0.5])
    """
    if mistaken:
        raise RuleError("write @rule() for a rule with no state, or name its state, as in @rule(m=Moment())")
    return lambda function: Rule(function, state)
