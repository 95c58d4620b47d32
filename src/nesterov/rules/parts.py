"""The pieces that several rules share. Equation numbers are those of Dozat (2016).

Numbers are multiplied together before they meet an array, so that a kernel computes them once per tensor.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from .keywords import Range
from .language import Array, Scalar


class Momenta(NamedTuple):
    """Where a tensor stands in its momentum schedule."""

    mu: Array  # μ_t
    mu_next: Array  # μ_{t+1}
    product: Array  # μ_1 ··· μ_t


def momentum_product(variant: str) -> Scalar:
    """torch keeps it in float32, and its results follow that rounding. After the first steps it is close to 0."""
    return Scalar(start=1.0, late_start=0.0, limits=Range(0, 1), bits=32 if variant == "torch" else 64)


def scheduled(schedule: Callable[[Array], Array], state: Any, t: Array) -> Momenta:
    state.mu_product *= schedule(t)
    return Momenta(schedule(t), schedule(t + 1), state.mu_product)


def decaying_mean(mean: Array, sample: Array, decay: Array) -> Array:
    return decay * mean + (1 - decay) * sample


def decaying_square(mean: Array, grad: Array, decay: Array) -> Array:
    return decay * mean + (1 - decay) * grad * grad  # scaled before it is squared, to put off overflow


def nesterov_mean(m: Array, grad: Array, mu: Array, mu_next: Array) -> Array:
    """The next step's momentum in place of this step's, with no bias correction."""
    return mu_next * m + (1 - mu) * grad


def classical_step(m: Array, lr: Array, momenta: Momenta) -> Array:
    """α · m̂: equation 8."""
    return lr / (1 - momenta.product) * m


def nesterov_step(m: Array, grad: Array, lr: Array, momenta: Momenta) -> Array:
    """The next step's momentum in place of this step's: equation 13."""
    mu, mu_next, product = momenta
    return lr * mu_next / (1 - product * mu_next) * m + lr * (1 - mu) / (1 - product) * grad


def allows_decay(step: Array, weight: Array) -> Array:
    return step * weight >= 0


class Decay(NamedTuple):
    """Weight decay: an L2 penalty in the gradient, or decoupled from it (Loshchilov and Hutter, 2019).

    Cautious decay (Chen et al., 2025) acts only where the step does not oppose it.
    """

    xp: Any
    weight: Array
    rate: Array | None
    decoupled: bool
    cautious: bool

    def in_gradient(self, grad: Array) -> Array:
        return grad if self.rate is None or self.decoupled else grad + self.rate * self.weight

    def in_step(self, step: Array, lr: Array) -> Array:
        if self.rate is None or not self.decoupled:
            return step
        decayed = step + lr * self.rate * self.weight
        return self.xp.where(allows_decay(step, self.weight), decayed, step) if self.cautious else decayed


def check_cautious_decay(cautious_decay: bool, decoupled_weight_decay: bool) -> None:
    if cautious_decay and not decoupled_weight_decay:
        raise ValueError("cautious_decay needs decoupled weight decay, as in AdamW; here decay is in the gradient")


def reaches_one(number: Any) -> bool:
    return isinstance(number, Real) and float(number) >= 1  # a traced array has no value yet
