"""LAMB (You et al., 2020): Adam's step, scaled to the norm of each weight tensor. See docs/rules.md."""

from nesterov.rules import BelowOne, Moment, rule


@rule(m=Moment(), n=Moment(signed=False))
def lamb(xp, weight, grad, state, t, *, lr=1e-3, b1: BelowOne = 0.9, b2: BelowOne = 0.999, eps=1e-6, weight_decay=0.01):
    state.m = b1 * state.m + (1 - b1) * grad
    state.n = b2 * state.n + (1 - b2) * grad * grad
    adam = 1 / (1 - b1**t) * state.m / (xp.sqrt(1 / (1 - b2**t) * state.n) + eps)
    update = adam + weight_decay * weight
    weight_norm, update_norm = xp.sqrt(xp.sum(weight**2)), xp.sqrt(xp.sum(update**2))
    trust = xp.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)
    return lr * trust * update
