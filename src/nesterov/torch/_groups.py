"""The keywords that every optimizer adds to torch's, and the plain data in which a group holds its settings."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import torch

from nesterov.kernels.buffers import Buffers, Counting
from nesterov.kernels.formula import Formula
from nesterov.kernels.step import Step, average_only
from nesterov.kernels.tracing import outline
from nesterov.rules.look_ahead import DEFAULT_DECAY
from nesterov.schedules import Schedule

from ._engine.recipe import Group, Idle, Recipe, Sparse
from ._engine.state import AVERAGE


class Extras(TypedDict, total=False):
    """`FusedOptimizer` describes them."""

    variant: str | None
    momentum_schedule: str | list[Any] | dict[str, Any] | Callable[[int], float] | None
    rounding: Literal["stochastic", "nearest"]
    state_dtype: str | torch.dtype | None
    weight_correction: bool
    max_grad_norm: float | None
    ema_decay: float | None
    lazy: bool
    look_ahead: float | None
    look_ahead_decay: float
    cautious_decay: bool


RULE_EXTRAS: Group = {"variant": None, "momentum_schedule": None, "cautious_decay": False}
STAGE_EXTRAS: Group = {
    "rounding": "stochastic",
    "state_dtype": None,
    "weight_correction": False,
    "max_grad_norm": None,
    "ema_decay": None,
    "lazy": False,
    "look_ahead": None,
    "look_ahead_decay": DEFAULT_DECAY,
}
EXTRAS = RULE_EXTRAS | STAGE_EXTRAS
"""A group holds only the extras that differ from these, so by default it has exactly torch's keys."""

_TORCH_SWITCHES = ("maximize", "differentiable", "capturable", "fused")
_SWITCHES = (*_TORCH_SWITCHES, "rounding", "state_dtype", "weight_correction", "lazy")
_AVERAGING = Idle(average_only, lambda param, held: param.requires_grad or AVERAGE[0] in held, (*AVERAGE, "correction"))


def switches_of(group: Group) -> tuple[Any, ...]:
    """All that `recipe_for` reads from a group."""
    return *map(group.get, _SWITCHES), group.get("ema_decay") is None, group.get("max_grad_norm") is None


def check_extras(group: Group) -> None:
    extras = EXTRAS | group
    if extras["rounding"] not in ("stochastic", "nearest"):
        raise ValueError(f"rounding must be 'stochastic' or 'nearest', not {extras['rounding']!r}")
    if not isinstance(extras["state_dtype"], str | None):
        raise TypeError(f"state_dtype must be a torch.dtype or its name, such as 'int8', not {extras['state_dtype']!r}")
    for name in ("weight_correction", "lazy"):
        if not isinstance(extras[name], int):
            raise TypeError(f"{name} must be True or False, not {extras[name]!r}")
    for name in (*_TORCH_SWITCHES, "foreach"):  # torch would take the text "false" for True
        if isinstance(group.get(name), Collection) and not hasattr(group[name], "shape"):
            raise TypeError(f"{name} must be True or False, not {group[name]!r}")
    for name in ("max_grad_norm", "ema_decay"):
        if not isinstance(extras[name], int | float | torch.Tensor | None) or isinstance(extras[name], bool):
            raise TypeError(f"{name} must be a number or None, not {extras[name]!r}")
    if extras["look_ahead"] is None and extras["look_ahead_decay"] != DEFAULT_DECAY:
        raise ValueError("look_ahead_decay has no effect without look_ahead; to pause that, set it to 0")
    check_numbers(group)
    if group.get("differentiable") and (extras["state_dtype"] == "int8" or extras["weight_correction"]):
        raise ValueError("differentiable=True cannot pass gradients through 8-bit state or weight_correction")


def check_numbers(group: Group) -> None:
    """These may change at any step, and torch has no say in them."""
    if isinstance(limit := group.get("max_grad_norm"), int | float) and not limit > 0:
        raise ValueError(f"max_grad_norm must be positive, not {limit}")
    if isinstance(decay := group.get("ema_decay"), int | float) and not 0 <= decay <= 1:
        raise ValueError(f"ema_decay must lie in [0, 1], not {decay}")


class Traits(NamedTuple):
    """The habits of a class of torch's that are no part of its rule. `Buffers` and `Recipe` describe them."""

    counting: Counting = Counting.ALWAYS
    step_dtype: str = "float32"
    sparse: Sparse = Sparse.REFUSED
    takes_dense: bool = True
    restarts_repeats: bool = False
    corrects: bool = False  # bfloat16 weights, whatever the group says


def recipe_for(
    group: Group,
    formula: Formula,
    functions: Mapping[str, Any],
    traits: Traits,
    follows_torch: bool,
    tensors: Iterable[str],
) -> Recipe:
    if group.get("lazy") and not outline(formula).is_elementwise:
        raise ValueError(
            f"lazy=True needs a rule that takes each element alone, which {formula.rule.__name__} does not"
        )
    differentiable, averaged = bool(group.get("differentiable")), group.get("ema_decay") is not None
    stochastic = group.get("rounding", "stochastic") == "stochastic" and not differentiable
    step_dtype = traits.step_dtype if follows_torch and group.get("momentum_schedule") is None else "float64"
    storage = group.get("state_dtype"), stochastic, bool(group.get("weight_correction") or traits.corrects), averaged
    return Recipe(
        Step(formula, bool(group.get("maximize")), stochastic, measures_norm=group.get("max_grad_norm") is not None),
        _AVERAGING if averaged else None,
        formula,
        Buffers(formula, *storage, traits.counting, step_dtype),
        functions,
        frozenset(tensors),
        differentiable,
        group.get("capturable"),
        Sparse.LAZY if group.get("lazy") else traits.sparse,
        traits.takes_dense,
        traits.restarts_repeats,
    )


PLAIN_TYPES = {float, int, bool, str, tuple, list, type(None)}
CUSTOM = "custom"


def plain(value: Any) -> Any:
    """The same value as data that every tool for checkpoints takes, where it has such a form."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Schedule):
        return value.name, *value.arguments
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):  # such as Hydra's list
        members = [*map(plain, value)]
        if type(value) in (tuple, list) and all(new is old for new, old in zip(members, value, strict=True)):
            return value
        return members if type(value) is list else tuple(members)
    return value


class Functions(dict[str, Callable[..., Any]]):
    """A user's functions, by the names that stand for them in groups."""

    def make_plain(self, group: Group, keys: Container[str]) -> None:
        """Of the user's own keys, only NumPy's scalars are touched, which schedulers leave there."""
        for key, value in group.items():
            if key in keys or isinstance(value, np.generic):
                value = plain(value)
                group[key] = self._name_of(value) if callable(value) else value

    def _name_of(self, function: Callable[..., Any]) -> str:
        names = (CUSTOM if number == 1 else f"{CUSTOM} {number}" for number in count(1))
        return next(name for name in names if self.setdefault(name, function) == function)

    def resolved(self, value: Any) -> Any:
        """What a group's value for a function stands for."""
        if type(value) in (tuple, list) and value and isinstance(value[0], str):
            return Schedule(value[0], tuple(value[1:]))
        return self.get(value, value) if isinstance(value, str) else value
