"""The programs that back ends run. Each maps one tensor's stored operands to new ones."""

from dataclasses import dataclass
from typing import Any

from nesterov.rules import Array, Moment
from nesterov.rules.language import Declaration

from . import storage
from .dither import dither
from .formula import Formula
from .graph import FLUSH, GRAD_FACTOR, PROCEED, SQUARES, WORKSPACE
from .nodes import ITEM_SIZES, Operand, Scope, node
from .storage import Stored
from .subnormals import Margin
from .tracing import Update, trace
from .values import Value, astype, constant, isnan, operation, where

HUGE_SCALE = 2.0**-600
"""The last of `SQUARES` is that of float64 gradients whose squares would overflow, each times this."""

TOUCHED = Operand("is touched", "uint8", Scope.ELEMENT)
"""Where this is 0, an element and its moments keep their values."""

_AFTER_THE_FIRST = 2  # t, where no count is kept


@dataclass(frozen=True)
class Step:
    """Read, scale the gradient, apply the rule, average, round and write.

    The operands are `weight`, `grad`, `ordinal` (the tensor's number in its optimizer), and the formula's settings
    and state. These switch a stage on by being there: `step`, `grad_factor` (NaN skips the step), `correction`,
    `ema` and each moment's scale.
    """

    formula: Formula
    maximize: bool = False
    stochastic: bool = True
    measures_norm: bool = False

    def __call__(self, stored: Stored) -> dict[str, Any]:
        weight = storage.read_weight(stored)
        new: dict[str, Any] = {SQUARES: _squares(stored["grad"])} if self.measures_norm else {}
        grad = _scaled(astype(stored["grad"], weight.dtype), stored)
        grad = -grad if self.maximize else grad
        t, update = _traced(self.formula, stored, weight, grad)
        old = {name: _read(stored, weight, name, declared) for name, declared in update.touched.items()}
        margin = Margin.of(update.roots(), [x.node for x in (weight, grad, *old.values())])
        new[FLUSH] = margin.may_flush()

        if TOUCHED.name in stored:
            update = _masked(update, stored[TOUCHED.name] != 0, old)
        moments = {}
        for name, value in update.assigned.items():
            if not isinstance(declared := update.touched[name], Moment):
                new[name] = value
            elif ITEM_SIZES[stored[name].dtype] >= 4 or not self.stochastic:  # random rounding reaches zero by itself
                moments[name] = margin.settling(value, old[name], grad, declared.signed)
            else:
                moments[name] = value
        weight = weight - update.change
        noise = dither(t, stored["ordinal"]) if self.stochastic and _is_narrow(stored) else None
        written = {**storage.write_weight(weight, stored, noise), **storage.write_moments(moments, stored, noise)}
        return {**new, **written, **_averaged(stored, weight), **_gated(stored), "step": t}


def _traced(formula: Formula, stored: Stored, weight: Value, grad: Value) -> tuple[Value, Update]:
    t = astype(stored["step"], "float64") + 1 if "step" in stored else constant(_AFTER_THE_FIRST, "float64")
    return t, trace(
        formula, weight, grad, t,
        lambda name, declared: _read(stored, weight, name, declared),
        lambda setting: astype(stored[setting.name], "float64"),
    )  # fmt: skip


def _masked(update: Update, is_touched: Value, old: dict[str, Value]) -> Update:
    kept = {
        name: where(is_touched, new, old[name]) if new.node.varies else new for name, new in update.assigned.items()
    }
    return update._replace(change=where(is_touched, update.change, 0), assigned=kept)


def _read(stored: Stored, weight: Value, name: str, declared: Declaration) -> Any:
    return storage.read_moment(name, stored, weight.dtype) if isinstance(declared, Moment) else stored[name]


def _is_narrow(stored: Stored) -> bool:
    written = [value for name, value in stored.items() if name not in ("grad", TOUCHED.name, WORKSPACE)]
    return any(value.node.scope == Scope.ELEMENT and ITEM_SIZES[value.dtype] < 4 for value in written)


def _squares(grad: Value) -> list[Value]:
    """A tensor's part in the squared norm. No finite gradient overflows it."""
    wide = astype(grad, "float64")
    parts = [wide]
    if grad.dtype == "float64":
        is_huge = abs(wide) > 2.0**480
        parts = [where(is_huge, 0, wide), where(is_huge, wide, 0) * HUGE_SCALE]
    return [Value(node("sum", ((part * part).node,), "float64", Scope.SCALAR)) for part in parts]


def _scaled(grad: Value, stored: Stored) -> Any:
    if GRAD_FACTOR.name not in stored:
        return grad
    factor = stored[GRAD_FACTOR.name]
    first = where(factor < 2.0**-100, 2.0**-64, 1)  # the whole of such a factor would be subnormal in float32
    return factor / first * (first * grad)


def _gated(stored: Stored) -> dict[str, Array]:
    return {PROCEED: ~isnan(stored[GRAD_FACTOR.name])} if GRAD_FACTOR.name in stored else {}


def _averaged(stored: Stored, weight: Value) -> dict[str, Array]:
    """The mean of the weights after each step so far. `ema_weight` is the sum of those steps' decayed shares."""
    if "ema" not in stored:
        return {}
    decay, average = astype(stored["ema_decay"], "float64"), operation("finite", stored["ema"])
    total = decay * stored["ema_weight"] + (1 - decay)
    share = where(total > 0, (1 - decay) / total, 1)
    return {"ema": average + share * (weight - average), "ema_weight": total}


def average_only(stored: Stored) -> dict[str, Array]:
    """The step of a weight that has no gradient: it stays, and its average goes on approaching it."""
    return {**_averaged(stored, storage.read_weight(stored)), **_gated(stored)}


@dataclass(frozen=True)
class Shift:
    """Move the weight by what a formula makes of the state, with no gradient, and leave the state as it is."""

    formula: Formula
    is_lasting: bool = False  # the weight will not be put back, so its correction moves with it

    def __call__(self, stored: Stored) -> dict[str, Array]:
        weight = storage.read_weight(stored)
        _, update = _traced(self.formula, stored, weight, constant(0, weight.dtype))
        if self.is_lasting:
            return storage.write_weight(weight - update.change, stored, None)
        return {"weight": astype(weight - update.change, stored["weight"].dtype)}
