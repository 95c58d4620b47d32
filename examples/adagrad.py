"""Adagrad (Duchi et al., 2011): a step that shrinks with the sum of all squared gradients. See docs/rules.md."""

from nesterov.rules import Moment, rule


@rule(total=Moment(signed=False))
def adagrad(xp, weight, grad, state, t, *, lr=1e-2, lr_decay=0.0, weight_decay=0.0, eps=1e-10):
    grad = grad + weight_decay * weight
    state.total += grad**2
    return lr / (1 + (t - 1) * lr_decay) * grad / (xp.sqrt(state.total) + eps)
