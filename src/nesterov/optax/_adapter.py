"""The one adapter from a rule to an optax transformation."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov._jax import JAX, finite
from nesterov.kernels.hosted import HostedStep, is_linear, reads_weight, shared_scalars
from nesterov.kernels.tracing import Formula, outline, split
from nesterov.rules import Array, Moment, Rule
from nesterov.rules.language import Declaration

from ._keywords import at_count, at_start
from ._transform import RuleState

_LAST_COUNT = jnp.iinfo(jnp.int32).max


def scale_by_rule(rule: Rule, keywords: Mapping[str, Any], mean_dtype: Any = None) -> optax.GradientTransformation:
    """Turns gradients into the amounts to subtract. `mean_dtype` is that of the moments that 16 bits can hold."""
    formula, _, _ = split(rule, at_start(rule, keywords))
    declarations, shared = outline(formula).state, shared_scalars(formula)
    own = [name for name in declarations if name not in shared]

    def init(params: optax.Params) -> RuleState:
        def first(name: str, declared: Declaration) -> Any:
            if name in shared:
                return _first_value(declared, None, None)
            return jax.tree.map(lambda param: _first_value(declared, param, mean_dtype), params)

        return RuleState(jnp.zeros([], jnp.int32), {name: first(name, each) for name, each in declarations.items()})

    def update(updates: optax.Updates, state: RuleState, params: optax.Params = None) -> tuple[optax.Updates, Any]:
        if params is None and reads_weight(formula):
            raise ValueError(f"{rule.__name__} reads the weights, so pass `params` to `update`")
        _, numbers, functions = split(rule, at_count(rule, keywords, state.count))
        t = optax.safe_increment(state.count)

        def step_at(offset: int) -> Array:
            return jnp.minimum(t, _LAST_COUNT - max(offset, 0)) + offset if offset else t

        step = HostedStep(JAX, formula, numbers, functions, t, step_at, {name: state.kept[name] for name in shared})
        tree: Any
        grads, tree = jax.tree.flatten(updates, is_leaf=lambda grad: grad is None)
        weights = tree.flatten_up_to(params) if reads_weight(formula) else grads
        stored = [tree.flatten_up_to(state.kept[name]) for name in own]
        results = [
            _update_leaf(step, formula, weight, grad, dict(zip(own, held, strict=True)))
            for weight, grad, *held in zip(weights, grads, *stored, strict=True)
        ]
        kept = {**state.kept, **_stored_like(state.kept, step.new_shared())}
        kept |= {name: tree.unflatten([new[name] for _, new in results]) for name in own}
        return tree.unflatten([change for change, _ in results]), RuleState(t, kept)

    return optax.GradientTransformation(init, update)


def _first_value(declared: Declaration, param: Array, mean_dtype: Any) -> Array:
    if not isinstance(declared, Moment):
        return jnp.full([], declared.start, jnp.result_type(float))
    dtype = _working_dtype(param)  # in 16 bits, a second moment underflows or never decays
    if declared.signed and declared.min_bits < 32 and not declared.slow:
        dtype = jax.dtypes.canonicalize_dtype(mean_dtype or jnp.result_type(param, float))
    return (
        jnp.array(finite(param), dtype) if declared.start == "weight" else jnp.full_like(param, declared.start, dtype)
    )


def _working_dtype(*arrays: Array) -> Any:
    wide = [
        dtype for dtype in map(jnp.result_type, arrays) if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 4
    ]
    return jnp.result_type(jnp.float32, *wide)


def _stored_like(old: Mapping[str, Array], new: Mapping[str, Array]) -> dict[str, Array]:
    return {name: jnp.asarray(value, old[name].dtype) for name, value in new.items()}


def _update_leaf(
    step: HostedStep, formula: Formula, weight: Array, grad: Array, stored: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    if grad is None:
        return None, stored
    declarations = outline(formula).state
    arrays = {name: value for name, value in stored.items() if isinstance(declarations[name], Moment)}
    for name, array in {**arrays, "weight": weight}.items():
        if jnp.shape(array) != jnp.shape(grad):
            raise ValueError(f"a gradient has shape {jnp.shape(grad)}, but its {name} has {jnp.shape(array)}")
    dtype = _working_dtype(grad, weight, *arrays.values())
    if dtype.kind == "c" and not is_linear(formula):
        raise TypeError("a gradient is complex; wrap the optimizer in optax.contrib.split_real_and_imaginary")

    wide_grad = jnp.asarray(grad, dtype)
    wide_weight = wide_grad if weight is grad else jnp.asarray(weight, dtype)
    state = stored | {name: jnp.asarray(array, dtype) for name, array in arrays.items()}
    change, new = step.of_tensor(jnp.finfo(dtype).dtype.name, wide_weight, wide_grad, state)
    return change.astype(jnp.result_type(grad, float)), stored | _stored_like(stored, new)
