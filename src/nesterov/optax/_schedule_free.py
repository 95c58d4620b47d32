"""Schedule-Free AdamW and SGD, and the weights at which to evaluate them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import ScheduleFreeState

from nesterov._jax import finite
from nesterov._renames import Renames
from nesterov.rules import Array, Rule, schedule_free
from nesterov.rules.look_ahead import as_asked

from ._adapter import scale_by_rule
from ._keywords import at_count, check, unless_zero
from ._links import NumberOrSchedule
from ._transform import RuleState

_ADAMW_RENAMES = Renames(learning_rate="lr", b1="betas[0]", b2="betas[1]")
_SGD_RENAMES = Renames(learning_rate="lr", b1="momentum")
_FIELDS = {"weight_sum": "weight_sum", "lr_max": "max_lr", "z": "z"}


def _transform(
    inner: Rule, renames: Renames, state_dtype: Any, warmup_steps: int | None, **arguments: Any
) -> optax.GradientTransformationExtraArgs:
    arguments["warmup_steps"] = 0 if warmup_steps is None else warmup_steps
    rule, keywords = as_asked(inner, renames.keywords(arguments))
    check(rule, keywords, renames, lenient=False)
    if state_dtype is not None:
        schedule_free.check_precision("state_dtype", jnp.dtype(state_dtype).name)
    link = scale_by_rule(rule, keywords)

    def packed(state: RuleState, last_count: Array) -> ScheduleFreeState:
        used = at_count(rule, keywords, last_count)
        return ScheduleFreeState(
            b1=jnp.array(used["betas"][0] if "betas" in used else used["momentum"], state.kept["weight_sum"].dtype),
            step_count=optax.safe_increment(state.count),  # optax.contrib counts from 1
            base_optimizer_state={name: value for name, value in state.kept.items() if name not in _FIELDS},
            **{field: state.kept[name] for name, field in _FIELDS.items()},
        )

    def init(params: optax.Params) -> ScheduleFreeState:
        for path, param in jax.tree.leaves_with_path(params):
            schedule_free.check_precision(f"params{jax.tree_util.keystr(path)}", jnp.result_type(param, float).name)
        state = link.init(params)
        return packed(state, state.count)._replace(z=optax.tree.cast(state.kept["z"], state_dtype))

    def update(updates: optax.Updates, state: Any, params: optax.Params = None) -> tuple[optax.Updates, Any]:
        kept = {**state.base_optimizer_state, **{name: getattr(state, field) for name, field in _FIELDS.items()}}
        changes, new = link.update(updates, RuleState(count := state.step_count - 1, kept), params)
        return jax.tree.map(jnp.negative, changes), packed(new, count)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def schedule_free_adamw(
    learning_rate: optax.ScalarOrSchedule = 0.0025,
    warmup_steps: int | None = None,
    b1: Array = 0.9,
    b2: Array = 0.999,
    eps: Array = 1e-8,
    weight_decay: Array = 0.0,
    weight_lr_power: Array = 2.0,
    state_dtype: Any = None,
    *,
    r: Array = 0.0,
    cautious_decay: bool = False,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
) -> optax.GradientTransformationExtraArgs:
    """Schedule-Free AdamW (Defazio et al., 2024), in place of `optax.contrib.schedule_free_adamw`.

        n = β₂·n + (1 − β₂)·g²        z −= α · (g / (√(n / (1 − β₂^t)) + ε) + λ·y)
        x += c·(z − x)                y = (1 − β₁)·z + β₁·x

    c is this step's share of the sum of t^`r` · (the largest α so far)^`weight_lr_power`. The parameters hold y, and
    `schedule_free_eval_params` gives x.

    Examples:
        >>> optimizer = schedule_free_adamw(0.1)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0), 0.0)
        >>> round(float(update), 3)
        -0.1
    """
    return _transform(
        schedule_free.schedule_free_adamw, _ADAMW_RENAMES, state_dtype, warmup_steps, learning_rate=learning_rate,
        b1=b1, b2=b2, eps=eps, weight_decay=unless_zero(weight_decay), weight_lr_power=weight_lr_power, r=r,
        cautious_decay=cautious_decay, look_ahead=look_ahead, look_ahead_decay=look_ahead_decay,
    )  # fmt: skip


def schedule_free_sgd(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    warmup_steps: int | None = None,
    b1: Array = 0.9,
    weight_decay: Array = None,
    weight_lr_power: Array = 2.0,
    state_dtype: Any = None,
    *,
    r: Array = 0.0,
    cautious_decay: bool = False,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
) -> optax.GradientTransformationExtraArgs:
    """Schedule-Free SGD, in place of `optax.contrib.schedule_free_sgd`. x and y are those of `schedule_free_adamw`.

        z −= α · (g + λ·y)

    Examples:
        >>> optimizer = schedule_free_sgd(0.5)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0), 0.0)
        >>> float(update)
        -0.5
    """
    return _transform(
        schedule_free.schedule_free_sgd, _SGD_RENAMES, state_dtype, warmup_steps, learning_rate=learning_rate, b1=b1,
        weight_decay=unless_zero(weight_decay), weight_lr_power=weight_lr_power, r=r, cautious_decay=cautious_decay,
        look_ahead=look_ahead, look_ahead_decay=look_ahead_decay,
    )  # fmt: skip


def schedule_free_eval_params(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The average x, to evaluate or to ship. `state` may be that of a `chain`, `partition` or other wrapper.

    Examples:
        >>> optimizer, weight = schedule_free_sgd(1.0), 0.0
        >>> state = optimizer.init(weight)
        >>> for _ in range(2):
        ...     update, state = optimizer.update(1.0, state, weight)
        ...     weight += update
        >>> round(float(schedule_free_eval_params(state, weight)), 3)
        -1.5
    """
    if not (found := schedule_free_states(state)):
        raise ValueError("the state is not that of a Schedule-Free optimizer, and holds none")
    for part in found:
        params = jax.tree.map(partial(_average, part.b1), params, part.z)
    return params


def schedule_free_states(state: optax.OptState) -> list[ScheduleFreeState]:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, ScheduleFreeState))
    return [part for part in parts if isinstance(part, ScheduleFreeState)]


def _average(momentum: Array, weight: Array, z: Array) -> Array:
    if isinstance(z, optax.MaskedNode):  # another optimizer has this weight
        return weight
    return (weight - schedule_free.way_to(False, finite(weight), z, momentum)).astype(jnp.result_type(weight))
