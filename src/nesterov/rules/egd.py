"""Equilibrated gradient descent (Dauphin, de Vries and Bengio, 2015)."""

from typing import Any, Literal

from .keywords import BelowOne, NonNegative, OfStep, Positive
from .language import Array, Moment, rule
from .momentum import sgd
from .parts import momentum_product

_ROUNDING_NOISE = 1e-3  # of the damping


# The k-th probe moves the curvature by one part in k, which 16 bits would soon round away.
@rule(momentum_buffer=Moment(), curvature=Moment(signed=False, min_bits=32), mu_product=momentum_product)
def egd(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1e-2,
    momentum: BelowOne | None = None,
    damping: Positive = 1e-4,
    weight_decay: NonNegative | None = None,
    nesterov: bool = False,
    momentum_schedule: OfStep | None = None,
    variant: Literal["paper"] = "paper",
) -> Array:  # fmt: skip
    """The momentum of Dozat (2016), divided by the norm of each row of the Hessian.

    `curvature` is the mean of (H·z)² over random z. It is measured outside the rule, which only reads it.
    """
    step = sgd.function(
        xp, weight, grad, state, t, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov,
        momentum_schedule=momentum_schedule, variant=variant,
    )  # fmt: skip
    row_norm = xp.sqrt(state.curvature)
    # A row of zeros says nothing about how far to go, so that weight descends as it would under SGD.
    return step / xp.where(row_norm < _ROUNDING_NOISE * damping, xp.maximum(1, damping), row_norm + damping)


@egd.validator
def _check(momentum: float | None, nesterov: bool, momentum_schedule: OfStep | None) -> None:
    if nesterov and momentum is None and momentum_schedule is None:
        raise ValueError("nesterov=True needs a momentum above 0")
