"""RMSprop."""

from typing import Any, Literal

from .keywords import Fraction, NonNegative, OfStep
from .language import Array, Moment, rule
from .parts import Decay, check_cautious_decay, decaying_mean, decaying_square, reaches_one


# A variance is a difference of two means, which cancels the few bits that 16-bit storage has.
@rule(
    square_avg=lambda centered: Moment(signed=False, min_bits=32 if centered else 8),
    momentum_buffer=Moment(),
    grad_avg=Moment(min_bits=32),
)
def rmsprop(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1e-2,
    alpha: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative | None = None,
    decoupled_weight_decay: bool = False,
    cautious_decay: bool = False,
    momentum: NonNegative | None = None,
    nesterov: bool = False,
    centered: bool = False,
    bias_correction: bool = False,
    eps_in_sqrt: bool | None = None,
    momentum_schedule: OfStep | None = None,
    variant: Literal["torch", "keras", "optax", "paper"] = "torch",
) -> Array:  # fmt: skip
    """RMSprop (Tieleman and Hinton, 2012)."""
    decay = Decay(xp, weight, weight_decay, decoupled_weight_decay, cautious_decay)
    grad = decay.in_gradient(grad)
    unbias = 1 / (1 - alpha**t) if bias_correction or variant == "paper" else 1
    state.square_avg = decaying_square(state.square_avg, grad, alpha)
    n = unbias * state.square_avg
    if centered:
        state.grad_avg = decaying_mean(state.grad_avg, grad, alpha)
        n = xp.maximum(n - (unbias * state.grad_avg) ** 2, 0)  # rounding can take a variance below zero
    if eps_in_sqrt is None:
        eps_in_sqrt = variant in ("keras", "optax")
    direction = grad / (xp.sqrt(n + eps) if eps_in_sqrt else xp.sqrt(n) + eps)

    if momentum is None and momentum_schedule is None:
        return decay.in_step(lr * direction, lr)
    mu = momentum if momentum_schedule is None else momentum_schedule(t)
    rate_inside, rate_outside = (1, lr) if variant == "torch" else (lr, 1)
    m = state.momentum_buffer = mu * state.momentum_buffer + rate_inside * direction
    return decay.in_step(rate_outside * (rate_inside * direction + mu * m if nesterov else m), lr)


@rmsprop.validator
def _check(
    alpha: float, momentum: Any, centered: bool, bias_correction: bool, momentum_schedule: Any, variant: str
) -> None:
    if variant == "paper" and (centered or momentum is not None or momentum_schedule is not None):
        raise ValueError("the paper's RMSprop has no momentum and is not centered")
    if (variant == "paper" or bias_correction) and reaches_one(alpha):
        raise ValueError(f"the bias correction divides by 1 − alpha^t, so the decay alpha cannot be {alpha}")


rmsprop.validator(check_cautious_decay)
