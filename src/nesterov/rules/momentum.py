"""Gradient descent with classical or Nesterov momentum. Equation numbers are those of Dozat (2016)."""

from typing import Any, Literal

from .keywords import NonNegative, OfStep
from .language import Array, Moment, rule
from .parts import (
    Decay,
    check_cautious_decay,
    classical_step,
    decaying_mean,
    momentum_product,
    nesterov_step,
    reaches_one,
    scheduled,
)


def mean_step(grad: Array, state: Any, t: Array, lr: Array, schedule: OfStep, nesterov: bool) -> Array:
    """The paper's momentum, which is a mean of gradients: equations 7, 8 and 13."""
    momenta = scheduled(schedule, state, t)
    m = state.momentum_buffer = decaying_mean(state.momentum_buffer, grad, momenta.mu)
    return nesterov_step(m, grad, lr, momenta) if nesterov else classical_step(m, lr, momenta)


@rule(momentum_buffer=Moment(), mu_product=momentum_product)
def sgd(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1e-3,
    momentum: NonNegative | None = None,
    dampening: NonNegative | None = None,
    weight_decay: NonNegative | None = None,
    decoupled_weight_decay: bool = False,
    cautious_decay: bool = False,
    nesterov: bool = False,
    momentum_schedule: OfStep | None = None,
    variant: Literal["torch", "optax", "keras", "sutskever", "paper"] = "torch",
) -> Array:  # fmt: skip
    """The variants differ in what the buffer sums, which shows as soon as the learning rate changes."""
    decay = Decay(xp, weight, weight_decay, decoupled_weight_decay, cautious_decay)
    mu = momentum_schedule or (lambda t: momentum)
    grad = decay.in_gradient(grad)
    if momentum is None and momentum_schedule is None:
        step = lr * grad
    elif variant == "paper":
        step = mean_step(grad, state, t, lr, mu, nesterov)
    elif variant == "sutskever":  # a sum of steps: equations 1, 2, 10 and 11
        m = state.momentum_buffer = mu(t) * state.momentum_buffer + lr * grad
        step = mu(t + 1) * m + lr * grad if nesterov else m
    elif variant == "keras":  # a velocity
        v = state.momentum_buffer = mu(t) * state.momentum_buffer - lr * grad
        step = lr * grad - mu(t) * v if nesterov else -v
    else:  # a sum of gradients, of which torch dampens all but the first
        damped = grad if dampening is None else (1 - xp.where(t > 1, dampening, 0)) * grad
        m = state.momentum_buffer = mu(t) * state.momentum_buffer + damped
        step = lr * (grad + mu(t) * m if nesterov else m)
    return decay.in_step(step, lr)


@sgd.validator
def _check_sgd(momentum: float | None, dampening: float | None, variant: str) -> None:
    if dampening is not None and variant != "torch":
        raise ValueError(f"only variant 'torch' has dampening, not {variant!r}")
    if variant == "paper" and reaches_one(momentum):
        raise ValueError(f"variant 'paper' keeps a mean, so momentum must be below 1, not {momentum}")


@rule(momentum_buffer=Moment())
def point_ahead(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    momentum: NonNegative | None = 0.9,
    momentum_schedule: OfStep | None = None,
) -> Array:  # fmt: skip
    """The way to the point at which `nag` needs its gradient: equation 4."""
    if momentum is None and momentum_schedule is None:
        return 0
    return (momentum if momentum_schedule is None else momentum_schedule(t)) * state.momentum_buffer


@rule(momentum_buffer=Moment())
def nag(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1e-3,
    momentum: NonNegative | None = 0.9,
    weight_decay: NonNegative | None = None,
    momentum_schedule: OfStep | None = None,
    variant: str = "sutskever",
) -> Array:  # fmt: skip
    """Equations 5 and 6. The gradient was taken at the point ahead, so the L2 penalty is too."""
    momenta = {"momentum": momentum, "momentum_schedule": momentum_schedule}
    ahead = weight - point_ahead.function(xp, weight, grad, state, t, **momenta)
    return sgd.function(xp, ahead, grad, state, t, lr=lr, weight_decay=weight_decay, variant=variant, **momenta)


@nag.validator
def _check_nag(variant: str) -> None:
    if variant != "sutskever":
        raise ValueError(f"NAG has only variant 'sutskever'; for {variant!r}, or its checkpoints, use SGD")


sgd.validator(check_cautious_decay)
