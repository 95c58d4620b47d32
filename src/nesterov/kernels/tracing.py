"""Calls a rule on placeholders, and records what it computes."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partialmethod
from operator import add, mul, sub, truediv
from pathlib import Path
from typing import Any, NamedTuple

from nesterov.rules import Array, Moment, Rule, RuleError
from nesterov.rules.language import Declaration
from nesterov.schedules import FORMULAS

from .formula import Formula, Given, Numbers, labels_of, setting
from .namespace import HostFunction, Namespace
from .nodes import Node, Operand, Scope, in_order, node, operands_of
from .values import Value, astype, numeric, operation, spread


class Update(NamedTuple):
    """What a rule did."""

    change: Value
    assigned: dict[str, Value]
    touched: dict[str, Declaration]
    calls: dict[Operand, tuple[str, int]]  # for each, a keyword's function and what to add to t

    def roots(self) -> list[Node]:
        return [value.node for value in (self.change, *self.assigned.values())]


Reader = Callable[[str, Declaration], Value]
"""Gives the stored value of a piece of state: a moment in the weight's dtype, and a scalar in its own."""


class _StoredValue(Value):
    """The weight or a moment. In torch and NumPy `+=` would change it, so here that must not pass unnoticed."""

    __slots__ = ("_notice",)

    def __init__(self, recorded: Node, notice: Callable[[], None]) -> None:
        self.node, self._notice = recorded, notice

    def _in_place(self, operate: Callable[[Any, Any], Value], other: Any) -> Any:
        self._notice()
        return _StoredValue(operate(self, other).node, self._notice)

    __iadd__, __isub__ = partialmethod(_in_place, add), partialmethod(_in_place, sub)
    __imul__, __itruediv__ = partialmethod(_in_place, mul), partialmethod(_in_place, truediv)
    __ipow__ = partialmethod(_in_place, pow)


def _refuse_to_change_the_weight() -> None:
    raise TypeError("a rule cannot change the weight in place; return the amount to subtract from it")


class _State:
    """The `state` that a rule is handed."""

    _formula: Formula
    _weight: Value
    _read: Reader
    _assigned: dict[str, Value]
    _touched: dict[str, Declaration]
    _unstored: dict[str, traceback.StackSummary]  # where a moment was changed in place, and not assigned since

    def __init__(self, formula: Formula, weight: Value, read: Reader) -> None:
        vars(self).update(_formula=formula, _weight=weight, _read=read, _assigned={}, _touched={}, _unstored={})

    def _declared(self, name: str) -> Declaration:
        rule = self._formula.rule
        if name not in rule.state:
            raise AttributeError(f"the state has no {name!r}; @rule declares {', '.join(rule.state) or 'none'}")
        options = dict(zip(rule.keywords, self._formula.options, strict=True))
        return self._touched.setdefault(name, rule.declared(name, options))

    def __getattr__(self, name: str) -> Array:
        declaration = self._declared(name)
        value = self._assigned[name] if name in self._assigned else self._read(name, declaration)
        if not isinstance(declaration, Moment):
            return astype(value, "float64")
        return _StoredValue(value.node, lambda: self._unstored.update({name: traceback.extract_stack()}))

    def __setattr__(self, name: str, value: Array) -> None:
        declaration = self._declared(name)
        if isinstance(declaration, Moment):
            self._assigned[name] = Value(spread(value, self._weight).node)
            self._unstored.pop(name, None)
        elif numeric(value).node.varies:
            raise TypeError(f"{name} is a Scalar, but this has a value for each element; use xp.sum, or a Moment")
        else:
            self._assigned[name] = _computed_in(numeric(value).node, self._read(name, declaration).dtype)


def _computed_in(value: Node, dtype: str) -> Any:
    """torch updates a float32 scalar in float32, and its results follow that rounding."""
    if value.op in ("add", "sub", "mul", "div"):
        return operation(value.op, *[astype(Value(arg), dtype) for arg in value.args])
    return astype(Value(value), dtype)


def trace(
    formula: Formula, weight: Value, grad: Value, t: Value, read: Reader, number: Callable[[Operand], Value] = Value.of
) -> Update:
    """`number` gives the value of each setting."""
    rule, calls = formula.rule, dict[Operand, tuple[str, int]]()
    # An infinite weight, such as a masked logit, shows as 0. Decay then leaves it as it is, and not as NaN.
    seen = _StoredValue(node("finite", (weight.node,), weight.dtype), _refuse_to_change_the_weight)
    state = _State(formula, weight, read)

    def argument(name: str, option: Any) -> Any:
        numbers = tuple(number(setting(label)) for label in labels_of(name, option))
        if isinstance(option, Numbers):
            return numbers if option.schedule is None else lambda t: FORMULAS[option.schedule](t, *numbers)
        return HostFunction(name, t.node, calls) if option is Given.FUNCTION else numbers[0] if numbers else option

    keywords = {name: argument(name, option) for name, option in zip(rule.keywords, formula.options, strict=True)}
    try:
        change = rule.function(Namespace(weight), seen, grad, state, t, **keywords)
        if not isinstance(change, Value | int | float):
            raise TypeError(f"a rule returns the amount to subtract from the weight, not {type(change).__name__}")
    except Exception as error:
        raise RuleError(_pointed(str(error), rule, traceback.extract_tb(error.__traceback__))) from error
    for name, frames in state._unstored.items():
        raise RuleError(
            _pointed(f"this changes only a copy of {name}; assign the result to state.{name}", rule, frames)
        )
    return Update(spread(change, weight), state._assigned, state._touched, calls)


def _pointed(message: str, rule: Rule, stack: Sequence[traceback.FrameSummary] = ()) -> str:
    """The message, with the last line of the user's that led to it."""
    code, ours = rule.code, Path(__file__).parent
    frames = [frame for frame in stack if Path(frame.filename).parent != ours]
    frames = [frame for frame in frames if frame.filename == code.co_filename] or frames
    if "Value" in message:  # Python's or a library's own complaint about a placeholder
        message += ". Inside a rule, use operators and the functions of xp"
    if not frames:
        return f"{code.co_filename}:{code.co_firstlineno}: in {rule.__name__}: {message}"
    return f"{frames[-1].filename}:{frames[-1].lineno}: {message}\n    {frames[-1].line}"


STEP = Operand("t", "float64", Scope.SCALAR)


@cache
def on_placeholders(formula: Formula, dtype: str = "float64") -> Update:
    """The rule alone. Its inputs are `weight`, `grad`, `STEP`, its settings, and its state by name."""

    def read(name: str, declaration: Declaration) -> Value:
        is_moment = isinstance(declaration, Moment)
        return Value.of(Operand(name, dtype, Scope.ELEMENT) if is_moment else Operand(name, "float64", Scope.SCALAR))

    weight, grad = (Value.of(Operand(name, dtype, Scope.ELEMENT)) for name in ("weight", "grad"))
    return trace(formula, weight, grad, Value.of(STEP), read)


class Outline(NamedTuple):
    """What a formula needs from a front end."""

    state: dict[str, Declaration]  # in the order of declaration
    reads_step: bool
    calls: dict[Operand, tuple[str, int]]
    applies: str | None  # the keyword whose function it gives to `xp.apply`
    is_elementwise: bool


@cache
def outline(formula: Formula) -> Outline:
    update = on_placeholders(formula)
    nodes = in_order(update.roots())
    applied = [each.detail for each in nodes if each.op == "apply"]
    if len(applied) > 1:
        raise RuleError(_pointed("a rule may call xp.apply only once", formula.rule))
    return Outline(
        {name: update.touched[name] for name in formula.rule.state if name in update.touched},
        STEP in operands_of(update.roots()) or bool(update.calls),
        update.calls,
        applied[0] if applied else None,
        not any(each.op in ("sum", "max", "apply") for each in nodes),
    )


def called(formula: Formula, functions: Mapping[str, Any], steps: list[int]) -> dict[str, list[float]]:
    """Call a formula's functions of the step on the host, for tensors that are about to take these steps."""
    results = {}
    for operand, (keyword, offset) in outline(formula).calls.items():
        (limits,) = formula.rule.keywords[keyword].ranges
        values = {t: float(functions[keyword](t + offset)) for t in set(steps)}
        for t, value in values.items():
            if value not in limits:
                raise ValueError(f"{keyword}({t + offset}) returned {value}; it must lie in {limits}")
        results[operand.name] = [values[t] for t in steps]
    return results
