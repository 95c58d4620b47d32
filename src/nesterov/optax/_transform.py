"""Turns a rule into one link of an optax chain.

The rule runs with a learning rate of 1. optax's own links apply the rate and the decay, so their schedules,
masks and state are exactly optax's.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from nesterov._limits import require_schedule
from nesterov.rules import Array, Clock, Hyper, Moment, Momentum, Rule

MomentumSchedule: TypeAlias = Callable[[Array], Array] | None


class ScaleByNadamState(NamedTuple):
    """`optax.ScaleByAdamState` with μ_1 ··· μ_t, for variants and schedules that need it."""

    count: Array
    mu: optax.Updates
    nu: optax.Updates
    mu_product: Array


class ScheduledTraceState(NamedTuple):
    """`optax.TraceState` with the step count and μ_1 ··· μ_t, for variants and schedules that need them."""

    count: Array
    trace: optax.Updates
    mu_product: Array


def scale_by_rule(
    rule: Rule,
    hyper: Hyper,
    state_type: Any,
    fields: Mapping[str, str],
    schedule: MomentumSchedule = None,
    *,
    mean_dtype: Any = None,
    initial_scale: Array = 0.0,
) -> optax.GradientTransformation:
    """`fields` names the field of `state_type` that holds each of the rule's moments."""
    require_schedule(schedule, '; under inject_hyperparams, pass static_args="momentum_schedule"')
    names = [moment.name for moment in rule.moments]

    def pack(count: Array, product: Array, moments: Mapping[str, Any]) -> Any:
        values = {"count": count, "mu_product": product, **{fields[name]: moments[name] for name in names}}
        return state_type(*[values[field] for field in state_type._fields])

    def init(params: optax.Params) -> Any:
        def filled(moment: Moment) -> Any:
            value = 0.0 if moment.signed else initial_scale
            return jax.tree.map(lambda p: jnp.full_like(p, value, _state_dtype(moment, p, mean_dtype)), params)

        return pack(jnp.zeros([], jnp.int32), jnp.ones([]), {moment.name: filled(moment) for moment in rule.moments})

    def update(updates: optax.Updates, state: Any, params: optax.Params = None) -> tuple[optax.Updates, Any]:
        held = state._asdict()
        count = optax.safe_increment(held.get("count", 0))
        product = held.get("mu_product", jnp.ones([]))
        clock = _clock(rule, hyper, schedule, count, product)

        tree: Any
        grads, tree = jax.tree.flatten(updates, is_leaf=lambda g: g is None)
        stored = [tree.flatten_up_to(held[fields[name]]) for name in names]
        results = [
            _update_leaf(rule, hyper, clock, g, dict(zip(names, moments, strict=True)))
            for g, *moments in zip(grads, *stored, strict=True)
        ]
        moments = {name: tree.unflatten([new[name] for _, new in results]) for name in names}
        new_state = pack(count, jnp.asarray(clock.product, product.dtype), moments)
        return tree.unflatten([direction for direction, _ in results]), new_state

    return optax.GradientTransformation(init, update)


def _state_dtype(moment: Moment, param: Array, mean_dtype: Any) -> Any:
    if moment.signed and moment.min_bits < 32:
        return jax.dtypes.canonicalize_dtype(mean_dtype or jnp.result_type(param, float))
    return _working_dtype(param)  # in 16 bits, a second moment underflows or never decays


def _working_dtype(*arrays: Array) -> Any:
    wide = [
        dtype for dtype in map(jnp.result_type, arrays) if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 4
    ]
    return jnp.result_type(jnp.float32, *wide)


def _clock(rule: Rule, hyper: Hyper, schedule: MomentumSchedule, count: Array, product: Array) -> Clock:
    momenta = None if schedule is None else (schedule(count), schedule(optax.safe_increment(count)))
    return rule.clock(_cast(hyper, product.dtype), count.astype(product.dtype), product, momenta)


def _cast(numbers: Any, dtype: Any) -> Any:
    """Python's numbers stay as they are, so that 1 − ν is taken in double precision."""
    return jax.tree.map(lambda x: x if type(x) in (int, float) else jnp.asarray(x, dtype), numbers)


def _update_leaf(
    rule: Rule, hyper: Hyper, clock: Clock, g: Array, stored: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    if g is None:
        return None, stored
    if jnp.iscomplexobj(g) and not isinstance(rule, Momentum):
        raise TypeError("a gradient is complex; wrap the optimizer in optax.contrib.split_real_and_imaginary")
    for moment in stored.values():
        if jnp.shape(moment) != jnp.shape(g):
            raise ValueError(f"a gradient has shape {jnp.shape(g)}, but its state has {jnp.shape(moment)}")
    dtype = _working_dtype(g, *stored.values())
    state = {name: jnp.asarray(moment, dtype) for name, moment in stored.items()}
    direction, new = rule.update(jnp, jnp.asarray(g, dtype), state, *_cast((hyper, clock), jnp.finfo(dtype).dtype))
    return direction.astype(jnp.result_type(g, float)), {name: new[name].astype(stored[name].dtype) for name in new}
