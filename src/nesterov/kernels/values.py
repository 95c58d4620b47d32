"""Python's operators on nodes, and the few operations that only storage formats need."""

from __future__ import annotations

from functools import partialmethod
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from .nodes import Node, Operand, Scope, load, node

_UNKNOWN = "is not known while a rule is compiled"
_MAX_MULTIPLIED_POWER = 16


class Value:
    """A number or an array that a back end will compute. Arithmetic on it records nodes.

    Per-tensor values are float64. Where one meets an array it takes the array's dtype, as a number does in torch.
    """

    __slots__ = ("node",)
    __array_ufunc__ = None  # NumPy's scalars then leave `number * value` to this class

    def __init__(self, recorded: Node) -> None:
        self.node = recorded

    @classmethod
    def of(cls, operand: Operand) -> Value:
        return cls(load(operand))

    @property
    def dtype(self) -> str:
        return self.node.dtype

    def _arithmetic(self, op: str, other: Any, swap: bool = False) -> Any:
        if op == "mul" and isinstance(other, Real) and other == 1:
            return numeric(self)
        return operation(op, *((other, self) if swap else (self, other)))

    def _comparison(self, op: str, other: Any, swap: bool = False) -> Any:
        return operation(op, *((other, self) if swap else (self, other)), dtype="bool")

    def _logic(self, op: str, other: Any) -> Any:
        other = other if isinstance(other, Value) else constant(other, self.dtype)
        if "float" in self.dtype or "float" in other.dtype:
            raise TypeError("&, |, ^ and ~ combine masks; put each comparison in parentheses, as in (a > 0) & (b > 0)")
        return Value(node(op, (self.node, other.node), self.dtype))

    __add__, __radd__ = partialmethod(_arithmetic, "add"), partialmethod(_arithmetic, "add", swap=True)
    __sub__, __rsub__ = partialmethod(_arithmetic, "sub"), partialmethod(_arithmetic, "sub", swap=True)
    __mul__, __rmul__ = partialmethod(_arithmetic, "mul"), partialmethod(_arithmetic, "mul", swap=True)
    __truediv__, __rtruediv__ = partialmethod(_arithmetic, "div"), partialmethod(_arithmetic, "div", swap=True)
    __rpow__ = partialmethod(_arithmetic, "pow", swap=True)
    __lt__, __gt__ = partialmethod(_comparison, "lt"), partialmethod(_comparison, "lt", swap=True)
    __le__, __ge__ = partialmethod(_comparison, "le"), partialmethod(_comparison, "le", swap=True)
    __eq__, __ne__ = partialmethod(_comparison, "eq"), partialmethod(_comparison, "ne")
    __and__ = __rand__ = partialmethod(_logic, "and")
    __or__ = __ror__ = partialmethod(_logic, "or")
    __xor__ = __rxor__ = partialmethod(_logic, "xor")
    __lshift__, __rshift__ = partialmethod(_logic, "shl"), partialmethod(_logic, "shr")

    def __invert__(self) -> Any:
        return self ^ True

    def __pos__(self) -> Any:
        return numeric(self)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return operation("abs", self)

    def __floordiv__(self, other: Any) -> Any:
        return operation("floor", self / other)

    def __rfloordiv__(self, other: Any) -> Any:
        return operation("floor", other / self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, Real):
            power = float(exponent)
            if abs(power) == 0.5:
                return operation("sqrt", self) if power > 0 else 1 / operation("sqrt", self)
            if power.is_integer() and 1 <= abs(power) <= _MAX_MULTIPLIED_POWER:
                return _multiplied(numeric(self) if power > 0 else 1 / self, int(abs(power)))
        return operation("pow", self, exponent)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"`if`, `and`, `or`, `max` and `min` need a value that {_UNKNOWN}. Use xp.where, &, |, xp.maximum or "
            "xp.minimum, or choose with a keyword that is a bool, a string or None"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(f"this value {_UNKNOWN}, so `math` and `float` cannot take it; use the functions of xp")

    def __index__(self) -> NoReturn:
        raise TypeError(f"this value {_UNKNOWN}, so it cannot count or index; pass a function of the step as a keyword")

    def __hash__(self) -> NoReturn:
        raise TypeError(f"this value {_UNKNOWN}, so it cannot be looked up; pass a function of the step as a keyword")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"this value {_UNKNOWN}, so NumPy cannot take it; use the functions of xp")


def _multiplied(base: Any, power: int) -> Any:
    if power == 1:
        return base
    half = _multiplied(base, power // 2)
    return half * half * base if power % 2 else half * half


def constant(number: Any, dtype: str) -> Any:
    if not isinstance(number, Real | np.bool_):
        raise TypeError(f"a rule computes with its arguments and with numbers, not with a {type(number).__name__}")
    with np.errstate(over="ignore"):
        exact = np.array(number).astype(dtype).item()
    return Value(node("constant", (), dtype, Scope.SETTING, exact))


def _float_behind(recorded: Node) -> str:
    """A mask counts in the precision of the numbers that were compared."""
    while recorded.dtype == "bool" and recorded.args:
        recorded = max(recorded.args, key=lambda arg: arg.scope)
    return "float64" if recorded.dtype == "bool" else recorded.dtype


def alike(*values: Any) -> list[Any]:
    """The values in the dtype of the one with the widest scope."""
    recorded = [value.node for value in values if isinstance(value, Value)]
    dtype = _float_behind(max(recorded, key=lambda each: each.scope)) if recorded else "float64"
    return [astype(value, dtype) for value in values]


def numeric(value: Any) -> Any:
    return alike(value)[0]


def operation(op: str, *values: Any, dtype: str | None = None) -> Any:
    args = tuple(value.node for value in alike(*values))
    return Value(node(op, args, dtype or args[0].dtype))


def astype(value: Any, dtype: str) -> Any:
    if not isinstance(value, Value):
        return constant(value, dtype)
    if value.dtype == dtype:
        return value
    if value.node.op == "constant":
        return constant(value.node.detail, dtype)
    return Value(node("astype", (value.node,), dtype))


def bitcast(value: Value, dtype: str) -> Any:
    return Value(node("bitcast", (value.node,), dtype))


def where(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Value):
        return numeric(a if constant(condition, "bool").node.detail else b)
    mask = condition if condition.dtype == "bool" else condition != 0
    if all(isinstance(x, Value) and x.dtype == "bool" for x in (a, b)):
        return (mask & a) | (~mask & b)
    # Between two numbers, a mask of an array chooses in the array's precision.
    branches_vary = any(isinstance(x, Value) and x.node.varies for x in (a, b))
    a, b = alike(a, b) if branches_vary or not mask.node.varies else alike(mask, a, b)[1:]
    return Value(node("where", (mask.node, a.node, b.node), a.dtype))


def maximum(a: Any, b: Any) -> Any:
    """The larger value, or NaN if either is."""
    return operation("maximum", a, b)


def minimum(a: Any, b: Any) -> Any:
    return operation("minimum", a, b)


def isnan(value: Any) -> Any:
    return operation("ne", value, value, dtype="bool")


def spread(value: Any, like: Value) -> Any:
    """The value of a tensor or of a block, at each element of `like`."""
    value = astype(value, like.dtype) if not isinstance(value, Value) or not value.node.varies else value
    if value.node.scope == Scope.ELEMENT:
        return astype(value, like.dtype)
    return Value(node("spread", (value.node, like.node), value.dtype))


def block_max(value: Value) -> Any:
    """The largest of each block of non-negative integers."""
    return Value(node("block_max", (value.node,), value.dtype, Scope.BLOCK))


def index() -> Any:
    """Each element's place in its tensor, which wraps around past 2^31."""
    return Value(node("index", (), "int32", Scope.ELEMENT))


def usually(quick: Value, careful: Value, unless: Value) -> Any:
    """`careful`, with a note that it equals `quick` in any block where the mask `unless` does not hold."""
    return Value(node("usually", (quick.node, careful.node, unless.node), careful.dtype))
