"""Trains 16-bit parameters without losing the updates that are too small for them."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov.rules import Array
from nesterov.rules.schedule_free import check_precision

from ._schedule_free import schedule_free_states
from ._storage import rounded
from ._transform import RoundingState


def stochastic_rounding(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizer in float32, and rounds each new 16-bit parameter up or down at random, without bias.

    It must be the outermost wrapper that changes updates. They are float32 numbers that lead exactly to the rounded
    parameters, so `optax.apply_updates` and Flax apply them as usual. Wider parameters are not touched.

    Examples:
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> optimizer = stochastic_rounding(optax.sgd(1e-3))
        >>> updates, _ = optimizer.update(params, optimizer.init(params), params)
        >>> round(float(optax.apply_updates(params, updates).mean(dtype=jnp.float32)), 3)
        0.999
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> RoundingState:
        state = inner.init(jax.tree.map(_widened, params))
        for param in filter(_is_narrow, jax.tree.leaves(params) if schedule_free_states(state) else ()):
            check_precision("params", param.dtype.name)
        return RoundingState(jnp.zeros([], jnp.int32), state)

    def update(
        updates: optax.Updates, state: RoundingState, params: optax.Params = None, **extra_args: Any
    ) -> tuple[optax.Updates, RoundingState]:
        if params is None:
            raise ValueError("stochastic_rounding reads the weights, so pass `params` to `update`")
        wide_updates, wide_params = jax.tree.map(_widened, (updates, params))
        updates, inner_state = inner.update(wide_updates, state.inner_state, wide_params, **extra_args)
        tree: Any
        changes, tree = jax.tree.flatten(updates, is_leaf=lambda change: change is None)
        t = state.count + 1  # it only seeds the rounding, so it may wrap around
        exact = [
            _to_rounded(param, change, t, ordinal)
            for ordinal, (param, change) in enumerate(zip(tree.flatten_up_to(params), changes, strict=True))
        ]
        return tree.unflatten(exact), RoundingState(t, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_narrow(array: Array) -> bool:
    return getattr(array, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _widened(array: Array) -> Array:
    return jnp.asarray(array, jnp.float32) if _is_narrow(array) else array


def _to_rounded(param: Array, change: Array, t: Array, ordinal: int) -> Array:
    if change is None or not _is_narrow(param):
        return change
    old = _widened(param)
    new = rounded({"weight": old + change}, (("weight", param.dtype.name),), t, ordinal)["weight"]
    return jnp.where(jnp.isinf(old), change, _widened(new) - old)
