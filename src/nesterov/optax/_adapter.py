"""The one adapter from a rule to an optax transformation."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov._jax import JAX
from nesterov.kernels.formula import Formula, split
from nesterov.kernels.hosted import HostedStep, is_linear, reads_weight, shared_scalars
from nesterov.kernels.storage import scale_name
from nesterov.kernels.tracing import outline
from nesterov.rules import Array, Rule

from ._keywords import at_count, at_start
from ._storage import OTHER_FORMAT, Storage, working_dtype
from ._transform import RuleState

_LAST_COUNT = jnp.iinfo(jnp.int32).max

Leaf = dict[str, Array]
"""The state of one leaf of the parameters, by name."""


def scale_by_rule(
    rule: Rule,
    keywords: Mapping[str, Any],
    mean_dtype: Any = None,
    state_dtype: Any = None,
    starts: Mapping[str, Array] = {},
) -> optax.GradientTransformation:
    """Turns gradients into the amounts to subtract. `starts` has first values for moments, in place of the rule's."""
    formula, _, _ = split(rule, at_start(rule, keywords))
    declarations, shared = outline(formula).state, shared_scalars(formula)
    storage = Storage(formula, mean_dtype, state_dtype)
    own = [name for name in declarations if name not in shared]

    def first_scalar(name: str) -> Array:
        return jnp.full([], float(declarations[name].start), jnp.result_type(float))

    def init(params: optax.Params) -> RuleState:
        weights, tree = jax.tree.flatten(params)
        scalars = [name for name in own if name not in storage.moments]
        leaves = [storage.first(weight, starts) | {name: first_scalar(name) for name in scalars} for weight in weights]
        kept = {name: first_scalar(name) for name in shared} | _by_name(leaves, tree, own)
        if state_dtype is not None:
            kept |= _scales_of(leaves, storage)
        return RuleState(jnp.zeros([], jnp.int32), kept)

    def update(updates: optax.Updates, state: RuleState, params: optax.Params = None) -> tuple[optax.Updates, Any]:
        if not isinstance(state, RuleState):
            raise ValueError(OTHER_FORMAT)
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
        leaves, changes = _by_leaf(state.kept, tree, own), []
        for ordinal, (weight, grad, leaf) in enumerate(zip(weights, grads, leaves, strict=True)):
            change, new = (None, {}) if grad is None else _step_leaf(step, formula, storage, weight, grad, leaf)
            moments = {name: new.pop(name) for name in storage.moments if name in new}
            leaf |= _stored_like(leaf, new) | storage.write(moments, leaf, t, ordinal)
            changes.append(change)
        scales = {name: each for name, each in _scales_of(leaves, storage).items() if name in state.kept}
        kept = {**state.kept, **_stored_like(state.kept, step.new_shared()), **_by_name(leaves, tree, own), **scales}
        return tree.unflatten(changes), RuleState(t, kept)

    return optax.GradientTransformation(init, update)


def _by_name(leaves: list[Leaf], tree: Any, names: list[str]) -> dict[str, Any]:
    return {name: tree.unflatten([leaf[name] for leaf in leaves]) for name in names}


def _with_state(leaves: list[Leaf]) -> list[Leaf]:
    """A parameter that is None has no number."""
    return [leaf for leaf in leaves if any(value is not None for value in leaf.values())]


def _scales_of(leaves: list[Leaf], storage: Storage) -> dict[str, Any]:
    """They go by the leaves' numbers. In a tree like the parameters, Flax and optax would shard them like those.

    With none there is a zero, which `optax.tree_map_params` lets stand for any tree that is not like the parameters.
    """
    numbered = dict(enumerate(_with_state(leaves)))
    return {
        name: {str(number): leaf[name] for number, leaf in numbered.items() if name in leaf} or jnp.zeros([])
        for name in map(scale_name, storage.moments)
    }


def _by_leaf(kept: Mapping[str, Any], tree: Any, names: list[str]) -> list[Leaf]:
    trees = {name: tree.flatten_up_to(kept[name]) for name in names}
    leaves = [{name: trees[name][place] for name in names} for place in range(tree.num_leaves)]
    numbered = _with_state(leaves)
    for name in map(scale_name, names):
        for number, scales in kept[name].items() if isinstance(kept.get(name), Mapping) else ():
            numbered[int(number)][name] = scales
    return leaves


def _stored_like(old: Mapping[str, Array], new: Mapping[str, Array]) -> dict[str, Array]:
    return {name: jnp.asarray(value, old[name].dtype) for name, value in new.items()}


def _step_leaf(
    step: HostedStep, formula: Formula, storage: Storage, weight: Array, grad: Array, stored: Leaf
) -> tuple[Array, Leaf]:
    """The change, and the state that the rule assigned, in working precision."""
    arrays = {name: stored[name] for name in storage.moments}
    for name, array in {**arrays, "weight": weight}.items():
        if jnp.shape(array) != jnp.shape(grad):
            raise ValueError(f"a gradient has shape {jnp.shape(grad)}, but its {name} has {jnp.shape(array)}")
    storage.check(stored)
    dtype = working_dtype(grad, weight, *arrays.values())
    if dtype.kind == "c" and not is_linear(formula):
        raise TypeError("a gradient is complex; wrap the optimizer in optax.contrib.split_real_and_imaginary")

    wide_grad = jnp.asarray(grad, dtype)
    wide_weight = wide_grad if weight is grad else jnp.asarray(weight, dtype)
    state = stored | storage.read(stored, dtype)
    change, new = step.of_tensor(jnp.finfo(dtype).dtype.name, wide_weight, wide_grad, state)
    return change.astype(jnp.result_type(grad, float)), new
