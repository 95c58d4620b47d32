"""What a parameter group asks for, apart from the numbers that may change at any step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import torch

from nesterov.kernels.buffers import Buffers
from nesterov.kernels.graph import Program
from nesterov.kernels.step import Step
from nesterov.rules import Rule

Group: TypeAlias = dict[str, Any]


class Extras(TypedDict, total=False):
    """The keywords that every optimizer adds to torch's. `FusedOptimizer` describes them."""

    variant: str | None
    momentum_schedule: Callable[[int], float] | None
    rounding: Literal["stochastic", "nearest"]
    state_dtype: torch.dtype | None
    weight_correction: bool
    max_grad_norm: float | None
    ema_decay: float | None


DEFAULT_EXTRAS: Group = {
    "variant": None,
    "momentum_schedule": None,
    "rounding": "stochastic",
    "state_dtype": None,
    "weight_correction": False,
    "max_grad_norm": None,
    "ema_decay": None,
}
"""A group holds only the extras that differ from these, so by default it has exactly torch's keys."""


@dataclass(frozen=True)
class Recipe:
    program: Program
    buffers: Buffers
    schedule: Callable[[int], float] | None = field(default=None, hash=False)
    differentiable: bool = False
    capturable: bool = False
    takes_sparse: bool = False


class GroupReader(Protocol):
    """How a `Plan` reads parameter groups."""

    def _recipe(self, group: Group) -> Recipe: ...

    def _options(self, group: Group) -> tuple[Any, ...]:
        """A quick stand-in for the recipe: while it stays equal, so does the recipe."""

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        """Values for the fields of `Hyper`, in order."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def recipe_for(rule: Rule, group: Group) -> Recipe:
    """Check a group's extras, and combine them with its rule."""
    extras = {**DEFAULT_EXTRAS, **group}
    schedule, state_dtype = extras["momentum_schedule"], extras["state_dtype"]
    differentiable = bool(group.get("differentiable"))
    if schedule is not None and not callable(schedule):
        raise TypeError(f"momentum_schedule must be a function of the step, not {schedule!r}")
    if extras["rounding"] not in ("stochastic", "nearest"):
        raise ValueError(f"rounding must be 'stochastic' or 'nearest', not {extras['rounding']!r}")
    if state_dtype is not None and not isinstance(state_dtype, torch.dtype):
        raise TypeError(f"state_dtype must be a torch.dtype such as torch.bfloat16, not {state_dtype!r}")
    if extras["max_grad_norm"] is not None and not extras["max_grad_norm"] > 0:
        raise ValueError(f"max_grad_norm must be positive, not {extras['max_grad_norm']}")
    if extras["ema_decay"] is not None and not 0 <= extras["ema_decay"] <= 1:
        raise ValueError(f"ema_decay must lie in [0, 1], not {extras['ema_decay']}")
    if differentiable and (state_dtype == torch.int8 or extras["weight_correction"]):
        raise ValueError("differentiable=True cannot pass gradients through 8-bit state or weight_correction")
    if state_dtype == torch.int8 and group.get("eps") == 0:
        raise ValueError("state_dtype=torch.int8 needs eps > 0: one 0/0 would spoil its whole block")

    stochastic = extras["rounding"] == "stochastic" and not differentiable
    may_skip = bool(extras["max_grad_norm"] or group.get("fused"))
    return Recipe(
        Step(rule, bool(group.get("decoupled_weight_decay")), bool(group.get("maximize")), stochastic),
        Buffers(
            rule,
            None if state_dtype is None else dtype_name(state_dtype),
            stochastic,
            corrected=bool(extras["weight_correction"]),
            averaged=extras["ema_decay"] is not None,
            # If steps can be skipped, a buffer's existence does not show that the undampened first one is over.
            always_count=may_skip and bool(group.get("dampening")),
        ),
        schedule,
        differentiable,
        bool(group.get("capturable")),
        takes_sparse=not rule.counts_steps,
    )
