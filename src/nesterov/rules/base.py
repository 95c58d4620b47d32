"""What every rule is made of.

A rule uses arithmetic, `abs`, and `sqrt`, `maximum` and `where` from the namespace `xp` that it is handed.
Scalars are multiplied together before they meet an array, so that a kernel computes them once per tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A Python number, a framework's array, or a value that is being traced into a kernel."""

State: TypeAlias = Mapping[str, Array]


class Hyper(NamedTuple):
    """The numbers that may change at any step. No kernel is compiled for their values."""

    lr: Array
    beta: Array = 0.0  # the momentum constant
    nu: Array = 0.0  # the decay of the second moment
    eps: Array = 0.0
    weight_decay: Array = 0.0
    dampening: Array = 0.0
    momentum_decay: Array = 0.0
    ema_decay: Array = 0.0


class Clock(NamedTuple):
    """Where one tensor stands in its momentum schedule."""

    t: Array  # 1, 2, ...
    mu: Array  # μ_t
    mu_next: Array  # μ_{t+1}
    product: Array  # μ_1 ··· μ_t


class Moment(NamedTuple):
    """An array of state with the shape of the weight. It starts at zero."""

    name: str
    signed: bool
    min_bits: int = 8  # narrower storage would bias the rule, not just add noise


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """An update rule with its discrete options fixed."""

    variant: str = "torch"
    scheduled: bool = False  # μ_t comes from the user's schedule

    counts_steps: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.variant not in self.variants:
            raise ValueError(f"unknown variant {self.variant!r}; choose from {', '.join(self.variants)}")

    @property
    @abstractmethod
    def variants(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def moments(self) -> tuple[Moment, ...]: ...

    @property
    def tracks_product(self) -> bool:
        """Whether μ_1 ··· μ_t is kept as state. Otherwise it is μ^t."""
        return False

    @abstractmethod
    def update(self, xp: Any, g: Array, state: State, h: Hyper, clock: Clock) -> tuple[Array, State]:
        """Return the amount to subtract from the weight, and the new moments."""

    def momentum(self, h: Hyper, t: Array) -> Array:
        """μ_t when the user gives no schedule."""
        return h.beta

    def clock(
        self, h: Hyper, t: Array, last_product: Array = None, momenta: tuple[Array, Array] | None = None
    ) -> Clock:
        """The clock at step t. A scheduled rule is given `momenta`, its μ_t and μ_{t+1}."""
        mu, mu_next = momenta or (self.momentum(h, t), self.momentum(h, t + 1))
        return Clock(t, mu, mu_next, last_product * mu if self.tracks_product else mu**t)


def decaying_mean(mean: Array, sample: Array, decay: Array) -> Array:
    return decay * mean + (1 - decay) * sample


def decaying_square(mean: Array, g: Array, decay: Array) -> Array:
    return decay * mean + (1 - decay) * g * g  # scaled before it is squared, to put off overflow


def nesterov_mean(m: Array, g: Array, clock: Clock) -> Array:
    """The next step's momentum in place of this step's, with no bias correction."""
    return clock.mu_next * m + (1 - clock.mu) * g


def classical_step(m: Array, lr: Array, clock: Clock) -> Array:
    """α · m̂: equation 8 of Dozat (2016)."""
    return lr / (1 - clock.product) * m


def nesterov_step(m: Array, g: Array, lr: Array, clock: Clock) -> Array:
    """The next step's momentum in place of this step's: equation 13 of Dozat (2016)."""
    _, mu, mu_next, product = clock
    return lr * mu_next / (1 - product * mu_next) * m + lr * (1 - mu) / (1 - product) * g
