"""The states of the transformations that optax does not have. Pickles find them by the name of this module."""

from typing import Any, NamedTuple

import optax

from nesterov.rules import Array


class RuleState(NamedTuple):
    """The state of an optimizer from `from_rule`, or of one that has a `state_dtype`.

    `kept` has the rule's state by name. Each is a tree like the parameters, or one number for all of them. The scales
    of an 8-bit moment are a dict, by the numbers of the leaves.
    """

    count: Array
    kept: dict[str, Any]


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


class RoundingState(NamedTuple):
    """The state of `stochastic_rounding`."""

    count: Array
    inner_state: optax.OptState
