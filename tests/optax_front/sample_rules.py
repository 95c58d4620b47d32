"""Rules that use the whole language, and the paths that `nesterov.numpy` takes with them. Keras's tests share them."""

from collections.abc import Callable

import numpy as np
from adagrad import adagrad
from lamb import lamb
from lion import lion
from numpy_front.problem import GRADIENTS, THETA

import nesterov.numpy
from nesterov.rules import Moment, OfStep, Scalar, rule

WEIGHTS = [THETA.astype("float32"), 3 * THETA[0].astype("float32")]
GRADS = [GRADIENTS[:6].astype("float32"), GRADIENTS[6:12, 0].astype("float32")]


def rising(t):
    return 0.9 * t / (t + 1)


def halved(array):
    return array / 2


@rule(anchor=Moment(start="weight"), total=Moment(signed=False, start=0.5, min_bits=32), rates=Scalar(start=1.0))
def anchored(xp, weight, grad, state, t, *, lr=0.1, pulls=(0.1, 0.2), schedule: OfStep = rising):
    state.total += grad**2
    state.rates += lr * schedule(t + 1)
    state.anchor += pulls[0] * (weight - state.anchor)
    return lr * grad / xp.sqrt(state.total) / state.rates + pulls[1] * (weight - state.anchor)


@rule(before=Scalar(), peak=Scalar(), last=Moment(), older=Moment())
def normalised(xp, weight, grad, state, t, *, lr=0.1, shrink: Callable = halved):
    state.before = state.peak
    state.peak = xp.maximum(0.9 * state.peak, xp.max(abs(grad))) + xp.mean(grad**2)
    state.last, state.older = grad, state.last
    return lr * xp.apply(shrink, grad + state.older) / (state.peak + state.before)


@rule()
def staircase(xp, weight, grad, state, t, *, period=1.0):
    return 0 * grad + (t + period - 1) // period


SAMPLES = {
    "lion": (lion, {"lr": 0.01, "weight_decay": 0.1}),
    "lamb": (lamb, {"lr": 0.01}),
    "adagrad": (adagrad, {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1}),
    "anchored": (anchored, {"lr": 0.2, "pulls": (0.3, 0.1)}),
    "normalised": (normalised, {"lr": 0.1}),
}


def by_numpy(rule, **keywords):
    """The weights after all steps."""
    weights = [weight.astype("float64") for weight in WEIGHTS]
    optimizer = nesterov.numpy.from_rule(rule)(weights, **keywords)
    for grads in zip(*GRADS, strict=True):
        optimizer.step(grads)
    return flat(weights)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])
