"""SGD and RMSprop, which share their momentum."""

from typing import Any

import optax

from nesterov._renames import Renames
from nesterov.kernels.tracing import outline
from nesterov.rules import Array
from nesterov.rules.momentum import sgd as sgd_rule
from nesterov.rules.rmsprop import rmsprop as rmsprop_rule

from ._links import MomentumSchedule, NumberOrSchedule, chained, checked, rule_link, with_rate
from ._transform import ScheduledTraceState

_RENAMES = Renames(decay="alpha")
_TRACE_FIELDS = {"momentum_buffer": "trace", "mu_product": "mu_product"}
_RMS_FIELDS = {"square_avg": "nu", "grad_avg": "mu"}


def _trace(dtype: Any, state_dtype: Any, **arguments: Any) -> optax.GradientTransformation:
    formula, keywords = checked(sgd_rule, _RENAMES, **arguments)
    needs = outline(formula)
    if not needs.state:
        return optax.identity()
    if needs.reads_step or "mu_product" in needs.state:
        return rule_link(sgd_rule, keywords, ScheduledTraceState, _TRACE_FIELDS, dtype, state_dtype, mu_product=1.0)
    return rule_link(sgd_rule, keywords, optax.TraceState, _TRACE_FIELDS, dtype, state_dtype)


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: Array = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    variant: str = "optax",
    momentum_schedule: MomentumSchedule = None,
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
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
    if state_dtype is not None and all(each is None for each in (momentum, momentum_schedule, look_ahead)):
        raise ValueError("state_dtype was given, but with these settings there is no state to store")
    momenta = {"momentum": momentum, "nesterov": nesterov, "momentum_schedule": momentum_schedule}
    trace = _trace(accumulator_dtype, state_dtype, variant=variant, **momenta)
    links = with_rate(sgd_rule, variant, trace, learning_rate)
    return chained(links, learning_rate, look_ahead, look_ahead_decay, state_dtype)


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
    look_ahead: NumberOrSchedule = None,
    look_ahead_decay: NumberOrSchedule = None,
    state_dtype: Any = None,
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
    scaling = {
        "decay": decay, "eps": eps, "eps_in_sqrt": eps_in_sqrt, "centered": centered,
        "bias_correction": bias_correction, "variant": variant,
    }  # fmt: skip
    momenta = {"momentum": momentum, "nesterov": nesterov, "momentum_schedule": momentum_schedule}
    checked(rmsprop_rule, _RENAMES, **scaling, **momenta)

    formula, keywords = checked(rmsprop_rule, _RENAMES, **scaling)
    counterpart = optax.scale_by_stddev if centered else optax.scale_by_rms
    state_type = type(counterpart(bias_correction=outline(formula).reads_step).init(()))  # optax exports two of four
    direction = rule_link(rmsprop_rule, keywords, state_type, _RMS_FIELDS, None, state_dtype, square_avg=initial_scale)
    trace = _trace(None, state_dtype, variant="optax", **momenta)
    links = [direction, *with_rate(rmsprop_rule, variant, trace, learning_rate)]
    return chained(links, learning_rate, look_ahead, look_ahead_decay, state_dtype)
