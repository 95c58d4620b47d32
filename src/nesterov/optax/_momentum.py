"""SGD and RMSprop, which share their momentum."""

from dataclasses import dataclass
from typing import Any

import optax

from nesterov import rules
from nesterov._limits import require_below_one, require_non_negative
from nesterov.rules import Array, Clock, Hyper, State

from ._transform import MomentumSchedule, ScheduledTraceState, scale_by_rule

_FIELDS = {"momentum_buffer": "trace", "square_avg": "nu", "grad_avg": "mu"}


@dataclass(frozen=True, kw_only=True)
class _DebiasedRMSprop(rules.RMSprop):
    """optax's `bias_correction`: the direction comes from corrected moments, which ν = 1 leaves as they are."""

    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        _, new = super().update(xp, g, state, h, clock)
        corrected = optax.tree.bias_correction(new, h.nu, clock.t)
        return super().update(xp, g, corrected, h._replace(nu=1.0), clock)[0], new


def _trace(
    momentum: Array, nesterov: bool, variant: str, schedule: MomentumSchedule, dtype: Any = None
) -> optax.GradientTransformation:
    rule = rules.Momentum(nesterov=nesterov, variant=variant, scheduled=schedule is not None)
    if momentum is None and schedule is None:
        if nesterov or dtype:
            raise ValueError("nesterov and accumulator_dtype need a momentum or a momentum_schedule")
        return optax.identity()
    (require_below_one if variant == "paper" else require_non_negative)(momentum=momentum)
    state_type = ScheduledTraceState if rule.scheduled or rule.tracks_product else optax.TraceState
    hyper = Hyper(1.0, 0.0 if momentum is None else momentum)
    return scale_by_rule(rule, hyper, state_type, _FIELDS, schedule, mean_dtype=dtype)


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Array = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent with classical (Polyak, 1964) or Nesterov momentum, in place of `optax.sgd`.

        b = μ·b + g        θ −= α·b, or with `nesterov`, θ −= α·(g + μ·b)

    `variant` is "optax" or "torch" (as above), "keras" or "sutskever" (α is inside b) or "paper" (b is a
    bias-corrected mean).

    Examples:
        >>> optimizer = sgd(0.1, momentum=0.9, nesterov=True)
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0))
        >>> round(float(update), 3)
        -0.19
    """
    trace = _trace(momentum, nesterov, variant, momentum_schedule, accumulator_dtype)
    rate = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(rate, trace) if variant in ("keras", "sutskever") else optax.chain(trace, rate)


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: Array = 0.9,
    eps: Array = 1e-8,
    initial_scale: Array = 0.0,
    eps_in_sqrt: bool | None = None,
    centered: bool = False,
    momentum: Array = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
) -> optax.GradientTransformationExtraArgs:
    """RMSprop (Tieleman and Hinton, 2012), in place of `optax.rmsprop`.

        n = ν·n + (1 − ν)·g²        b = μ·b + α·g / √(n + ε)        θ −= b

    `variant` is "optax" or "keras" (as above), "torch" (ε is outside the root, and α outside b) or "paper"
    (ε is outside the root, n is divided by 1 − ν^t, and there is no momentum). `eps_in_sqrt` overrides it.

    Examples:
        >>> optimizer = rmsprop(0.1, variant="paper")
        >>> update, _ = optimizer.update(1.0, optimizer.init(0.0))
        >>> round(float(update), 3)
        -0.1
    """
    require_below_one(decay=decay)
    require_non_negative(eps=eps, initial_scale=initial_scale)
    has_momentum = momentum is not None or momentum_schedule is not None
    rules.RMSprop(variant=variant, centered=centered, has_momentum=has_momentum)  # refuses what the variant lacks
    if eps_in_sqrt is None:
        eps_in_sqrt = variant in ("optax", "keras")
    debiased = bias_correction or variant == "paper"
    family = _DebiasedRMSprop if debiased else rules.RMSprop
    rule = family(variant="optax" if eps_in_sqrt else "torch", centered=centered)

    counterpart = (optax.scale_by_stddev if centered else optax.scale_by_rms)(bias_correction=debiased)
    state_type = type(counterpart.init(()))  # optax has four, and exports two
    direction = scale_by_rule(rule, Hyper(1.0, nu=decay, eps=eps), state_type, _FIELDS, initial_scale=initial_scale)
    rate, trace = optax.scale_by_learning_rate(learning_rate), _trace(momentum, nesterov, "optax", momentum_schedule)
    return optax.chain(direction, trace, rate) if variant == "torch" else optax.chain(direction, rate, trace)
