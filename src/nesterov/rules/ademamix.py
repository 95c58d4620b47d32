"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024)."""

from typing import Any

from .keywords import BelowOne, NonNegative, OfStep
from .language import Array, Moment, rule
from .parts import (
    Decay,
    Momenta,
    check_cautious_decay,
    classical_step,
    decaying_mean,
    decaying_square,
    momentum_product,
    scheduled,
)


@rule(
    exp_avg=Moment(),
    exp_avg_slow=Moment(slow=True),
    exp_avg_sq=Moment(signed=False),
    mu_product=momentum_product("paper"),
)
def ademamix(
    xp: Any, weight: Array, grad: Array, state: Any, t: Array, *,
    lr: NonNegative = 1e-3,
    betas: tuple[BelowOne, BelowOne, BelowOne] = (0.9, 0.999, 0.9999),
    alpha: NonNegative = 5.0,
    beta3_warmup: NonNegative | None = None,
    alpha_warmup: NonNegative | None = None,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative | None = None,
    weight_decay: NonNegative | None = None,
    decoupled_weight_decay: bool = True,
    cautious_decay: bool = False,
    momentum_schedule: OfStep | None = None,
) -> Array:  # fmt: skip
    """Adam, with a second and far slower mean of the gradients added to the first."""
    (fast, nu, slow), decay = betas, Decay(xp, weight, weight_decay, decoupled_weight_decay, cautious_decay)
    if alpha_warmup is not None:
        alpha = alpha * xp.minimum(t / alpha_warmup, 1)
    if beta3_warmup is not None:  # a half-life is proportional to 1 / log β, and rises in a straight line
        done = t / beta3_warmup
        slow = xp.where(done < 1, xp.exp(-1 / abs((1 - done) / xp.log(fast) + done / xp.log(slow))), slow)

    grad = decay.in_gradient(grad)
    momenta = Momenta(fast, fast, fast**t) if momentum_schedule is None else scheduled(momentum_schedule, state, t)
    state.exp_avg = decaying_mean(state.exp_avg, grad, momenta.mu)
    state.exp_avg_slow = decaying_mean(state.exp_avg_slow, grad, slow)
    n = state.exp_avg_sq = decaying_square(state.exp_avg_sq, grad, nu)
    unbias = 1 / (1 - nu**t)
    if eps_root is not None:
        n = n + eps_root / unbias
    step = classical_step(state.exp_avg, lr, momenta) + lr * alpha * state.exp_avg_slow
    return decay.in_step(step / (xp.sqrt(n) * unbias**0.5 + eps), lr)


ademamix.validator(check_cautious_decay)
