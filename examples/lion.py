"""Lion (Chen et al., 2023): the sign of a blend of the momentum and the gradient. See docs/rules.md."""

from nesterov.rules import Fraction, Moment, NonNegative, rule


@rule(m=Moment())
def lion(
    xp, weight, grad, state, t, *, lr: NonNegative = 1e-4, b1: Fraction = 0.9, b2: Fraction = 0.99, weight_decay=0.0
):
    direction = xp.sign(b1 * state.m + (1 - b1) * grad)
    state.m = b2 * state.m + (1 - b2) * grad
    return lr * (direction + weight_decay * weight)
