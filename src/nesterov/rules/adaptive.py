"""Adam and Adamax, and with `nesterov=True` Nadam and NAdamax."""

from typing import Any, Literal, TypeAlias

from nesterov.schedules import TORCH_DECAY, warmup_momentum

from .keywords import BelowOne, Fraction, NonNegative, OfStep
from .language import Array, Moment, rule
from .parts import (
    Decay,
    Momenta,
    check_cautious_decay,
    classical_step,
    decaying_mean,
    decaying_square,
    momentum_product,
    nesterov_mean,
    nesterov_step,
    scheduled,
)

Variant: TypeAlias = Literal["torch", "keras", "optax", "paper", "algoperf"]


def _momenta(
    state: Any, t: Array, beta: Array, pace: Array, schedule: OfStep | None, nesterov: bool, variant: Variant
) -> Momenta:
    if schedule is not None:
        return scheduled(schedule, state, t)
    if nesterov and variant in ("torch", "keras"):
        return scheduled(lambda t: warmup_momentum(t, beta, pace if variant == "torch" else 1.0), state, t)
    if nesterov and variant == "paper":
        return scheduled(lambda t: beta, state, t)
    return Momenta(beta, beta, beta**t)


def _numerator(
    grad: Array, state: Any, lr: Array, beta: Array, momenta: Momenta, nesterov: bool, variant: Variant
) -> Array:
    """Advance the mean of the gradients, and return the step before it is normalised."""
    mu, mu_next, _ = momenta
    decays_with_beta = nesterov and variant in ("torch", "keras", "optax")
    state.exp_avg = decaying_mean(state.exp_avg, grad, beta if decays_with_beta else mu)
    if not nesterov:
        return classical_step(state.exp_avg, lr, momenta)
    if variant == "algoperf":  # one bias correction for both terms
        return classical_step(nesterov_mean(state.exp_avg, grad, mu, mu_next), lr, momenta)
    return nesterov_step(state.exp_avg, grad, lr, momenta)


@rule(
    exp_avg=Moment(),
    exp_avg_sq=Moment(signed=False),
    max_exp_avg_sq=Moment(signed=False, min_bits=16),  # it would collect the peaks of 8-bit rounding noise
    mu_product=momentum_product,
)
def adam(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1e-3,
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    eps_root: NonNegative | None = None,
    weight_decay: NonNegative | None = None,
    decoupled_weight_decay: bool = False,
    cautious_decay: bool = False,
    amsgrad: bool = False,
    nesterov: bool = False,
    momentum_decay: NonNegative = TORCH_DECAY,
    momentum_schedule: OfStep | None = None,
    variant: Variant = "torch",
) -> Array:  # fmt: skip
    """Adam (Kingma and Ba, 2015), and with `nesterov` Nadam (Dozat, 2016)."""
    (beta, nu), decay = betas, Decay(xp, weight, weight_decay, decoupled_weight_decay, cautious_decay)
    grad = decay.in_gradient(grad)
    momenta = _momenta(state, t, beta, momentum_decay, momentum_schedule, nesterov, variant)
    step = _numerator(grad, state, lr, beta, momenta, nesterov, variant)
    n = state.exp_avg_sq = decaying_square(state.exp_avg_sq, grad, nu)

    unbias = 1 / (1 - nu**t)
    if eps_root is not None:  # lets a step be differentiated where n is 0
        n = n + eps_root / unbias
    if nesterov and variant == "paper":
        unbias = nu * unbias
    if not nesterov and variant == "keras":
        eps = eps * unbias**0.5
    if amsgrad:
        if variant == "optax":  # the maximum is taken after the bias correction
            n, unbias = unbias * n, 1.0
        n = state.max_exp_avg_sq = xp.maximum(state.max_exp_avg_sq, n)
    return decay.in_step(step / (xp.sqrt(n) * unbias**0.5 + eps), lr)


@rule(exp_avg=Moment(), exp_inf=Moment(signed=False), mu_product=momentum_product)
def adamax(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 2e-3,
    betas: tuple[BelowOne, Fraction] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative | None = None,
    decoupled_weight_decay: bool = False,
    cautious_decay: bool = False,
    nesterov: bool = False,
    momentum_decay: NonNegative = TORCH_DECAY,
    momentum_schedule: OfStep | None = None,
    variant: Variant = "torch",
) -> Array:  # fmt: skip
    """Adam with the infinity norm (Kingma and Ba, 2015), and with `nesterov` the NAdamax of Dozat (2016)."""
    (beta, nu), decay = betas, Decay(xp, weight, weight_decay, decoupled_weight_decay, cautious_decay)
    grad = decay.in_gradient(grad)
    momenta = _momenta(state, t, beta, momentum_decay, momentum_schedule, nesterov, variant)
    step = _numerator(grad, state, lr, beta, momenta, nesterov, variant)
    eps_outside = nesterov or variant == "keras"
    u = state.exp_inf = xp.maximum(nu * state.exp_inf, abs(grad) if eps_outside else abs(grad) + eps)
    return decay.in_step(step / (u + eps if eps_outside else u), lr)


@adam.validator
@adamax.validator
def _check_pace(momentum_decay: float, momentum_schedule: OfStep | None, variant: Variant) -> None:
    if (momentum_schedule is not None or variant != "torch") and momentum_decay != TORCH_DECAY:
        raise ValueError(
            "momentum_decay sets the pace of variant 'torch' alone; elsewhere pass "
            "momentum_schedule=nesterov.schedules.warmup(momentum, decay)"
        )


@adam.validator
def _check_adam(nesterov: bool, variant: Variant) -> None:
    if variant == "algoperf" and not nesterov:
        raise ValueError(f"unknown variant {variant!r} of Adam; choose from torch, keras, optax, paper")


@adamax.validator
def _check_adamax(nesterov: bool, variant: Variant) -> None:
    if variant in ("paper", "algoperf") and not nesterov:
        raise ValueError(f"unknown variant {variant!r} of Adamax; choose from torch, keras, optax")


adam.validator(check_cautious_decay)
adamax.validator(check_cautious_decay)
