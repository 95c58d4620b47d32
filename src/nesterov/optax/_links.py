"""The links from which the replacements for optax's optimizers are chained.

A rule runs with a learning rate of 1. optax's own links apply the rate and the decay, so their schedules, masks and
state are exactly optax's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov import rules
from nesterov._jax import finite
from nesterov._renames import Renames
from nesterov.kernels.formula import Formula, setting, split
from nesterov.kernels.nodes import operands_of
from nesterov.kernels.tracing import on_placeholders, outline
from nesterov.rules import Array, NonNegative, Rule
from nesterov.rules.look_ahead import as_asked
from nesterov.rules.parts import allows_decay

from ._adapter import scale_by_rule
from ._keywords import at_start, check
from ._storage import OTHER_FORMAT
from ._transform import RuleState

MomentumSchedule: TypeAlias = Callable[[Array], Array] | None
NumberOrSchedule: TypeAlias = optax.ScalarOrSchedule | None


def checked(rule: Rule, renames: Renames, **arguments: Any) -> tuple[Formula, dict[str, Any]]:
    """The formula and the keywords for optax's arguments. optax decides which numbers are valid."""
    keywords = {**renames.keywords(arguments), "lr": 1.0}
    check(rule, keywords, renames, lenient=True)
    return split(rule, keywords)[0], keywords


def rule_link(
    rule: Rule,
    keywords: Mapping[str, Any],
    state_type: Any,
    fields: Mapping[str, str],
    mean_dtype: Any,
    state_dtype: Any,
    **starts: Array,
) -> optax.GradientTransformation:
    """A rule as a link whose state is a `state_type`, unless a `state_dtype` asks for more than that can hold.

    `fields` names the field for each piece of the rule's state. `starts` has first values for pieces that the rule
    would start elsewhere, or does not have.
    """
    link = scale_by_rule(rule, keywords, mean_dtype, state_dtype, starts)
    if state_dtype is not None:
        return link
    names = outline(split(rule, at_start(rule, keywords))[0]).state
    other_counts = [field for field in state_type._fields if field.startswith("count_")]

    def packed(state: RuleState, others: Mapping[str, Any]) -> Any:
        values = {**others, "count": state.count, **{fields[name]: value for name, value in state.kept.items()}}
        values |= {field: jnp.copy(state.count) for field in other_counts}  # a buffer can be donated only once
        return state_type(*[values[field] for field in state_type._fields])

    def init(params: optax.Params) -> Any:
        lacking = {
            fields[name]: jnp.full([], x, jnp.result_type(float)) for name, x in starts.items() if name not in names
        }
        return packed(link.init(params), lacking)

    def update(updates: optax.Updates, state: Any, params: optax.Params = None) -> tuple[optax.Updates, Any]:
        if isinstance(state, RuleState):
            raise ValueError(OTHER_FORMAT)
        held = state._asdict()
        kept = {name: held[fields[name]] for name in names}
        updates, new = link.update(updates, RuleState(held.get("count", 0), kept), params)
        return updates, packed(new, held)

    return optax.GradientTransformation(init, update)


def with_rate(
    rule: Rule, variant: str, link: optax.GradientTransformation, learning_rate: optax.ScalarOrSchedule
) -> list[optax.GradientTransformation]:
    """A momentum's link and the rate, which comes first if the variant keeps it inside the momentum."""
    formula, _, _ = split(rule, {"variant": variant, "momentum": 0.5})  # without one, the order is the same
    rate = optax.scale_by_learning_rate(learning_rate)
    is_inside = setting("lr") in operands_of(value.node for value in on_placeholders(formula).assigned.values())
    return [rate, link] if is_inside else [link, rate]


def decay_link(weight_decay: optax.ScalarOrSchedule, mask: Any, cautious: bool) -> optax.GradientTransformation:
    """optax's decay. As in a rule, an infinite weight counts as 0, so it stays as it is and does not become NaN."""
    if not isinstance(cautious, int | np.bool_):
        raise TypeError(f"cautious_decay must be True or False, not {cautious!r}")
    decay = optax.add_decayed_weights(weight_decay, mask)

    def update(updates: optax.Updates, state: Any, params: optax.Params = None) -> Any:
        decaying = jax.tree.map(finite, params)
        if cautious and params is not None:
            decaying = jax.tree.map(_where_allowed, decaying, updates)
        return decay.update(updates, state, decaying)

    return optax.GradientTransformation(decay.init, update)


def _where_allowed(weight: Array, step: Array) -> Array:
    """The step's sign stands for it, since a product of 16-bit numbers may underflow."""
    return weight if step is None else jnp.where(allows_decay(jnp.sign(step), weight), weight, 0)


@rules.rule()
def _finished(xp: Any, weight: Array, grad: Array, state: Any, t: Array, *, lr: NonNegative = 1.0) -> Array:
    """An update that earlier links have made at the rate `lr`. The look-ahead is linear, so either sign will do."""
    return grad


def chained(
    links: Sequence[optax.GradientTransformation],
    learning_rate: optax.ScalarOrSchedule,
    look_ahead: NumberOrSchedule,
    look_ahead_decay: NumberOrSchedule,
    state_dtype: Any,
) -> optax.GradientTransformationExtraArgs:
    """The links of a whole step, and after them any look-ahead."""
    given = {"lr": learning_rate, "look_ahead": look_ahead, "look_ahead_decay": look_ahead_decay}
    rule, keywords = as_asked(_finished, given)
    if rule is _finished:
        return optax.chain(*links)
    check(rule, keywords, Renames(learning_rate="lr"), lenient=False)
    return optax.chain(*links, scale_by_rule(rule, keywords, state_dtype=state_dtype))
