"""The links from which the replacements for optax's optimizers are chained.

A rule runs with a learning rate of 1. optax's own links apply the rate and the decay, so their schedules, masks and
state are exactly optax's.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from nesterov._jax import finite
from nesterov._renames import Renames
from nesterov.kernels.nodes import operands_of
from nesterov.kernels.tracing import Formula, on_placeholders, outline, setting, split
from nesterov.rules import Array, Rule

from ._adapter import scale_by_rule
from ._keywords import check
from ._transform import RuleState

MomentumSchedule: TypeAlias = Callable[[Array], Array] | None


def checked(rule: Rule, renames: Renames, **arguments: Any) -> tuple[Formula, dict[str, Any]]:
    """The formula and the keywords for optax's arguments. optax decides which numbers are valid."""
    keywords = {**renames.keywords(arguments), "lr": 1.0}
    check(rule, keywords, renames, lenient=True)
    return split(rule, keywords)[0], keywords


def rule_link(
    rule: Rule, keywords: Mapping[str, Any], state_type: Any, fields: Mapping[str, str], dtype: Any, **starts: Array
) -> optax.GradientTransformation:
    """A rule as a link whose state is a `state_type`, with its means in `dtype`.

    `fields` names the field for each piece of the rule's state. `starts` has first values for fields that the rule
    would start elsewhere, or does not have.
    """
    link, names = scale_by_rule(rule, keywords, dtype), outline(split(rule, keywords)[0]).state

    def packed(state: RuleState, others: Mapping[str, Any]) -> Any:
        values = {**others, "count": state.count, **{fields[name]: value for name, value in state.kept.items()}}
        return state_type(*[values[field] for field in state_type._fields])

    def init(params: optax.Params) -> Any:
        state = packed(link.init(params), dict.fromkeys(starts, jnp.zeros([])))
        return state._replace(**{name: optax.tree.full_like(getattr(state, name), x) for name, x in starts.items()})

    def update(updates: optax.Updates, state: Any, params: optax.Params = None) -> tuple[optax.Updates, Any]:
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


def decay_link(weight_decay: optax.ScalarOrSchedule, mask: Any) -> optax.GradientTransformation:
    """optax's decay. As in a rule, an infinite weight counts as 0, so it stays as it is and does not become NaN."""
    decay = optax.add_decayed_weights(weight_decay, mask)
    return optax.GradientTransformation(
        decay.init, lambda updates, state, params=None: decay.update(updates, state, jax.tree.map(finite, params))
    )
