"""SGD with momentum, and Nesterov's accelerated gradient with a true look-ahead."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nesterov import rules
from nesterov._limits import require_below_one, require_non_negative
from nesterov.kernels.step import Step
from nesterov.rules import Hyper
from nesterov.rules.momentum import look_ahead

from ._optimizer import MomentumSchedule, Optimizer, Weights


class SGD(Optimizer):
    """Gradient descent with classical (Polyak, 1964) or Nesterov momentum.

        b = μ·b + g        θ −= α·b, or with `nesterov`, θ −= α·(g + μ·b)

    `variant` is "torch" or "optax" (as above), "keras" or "sutskever" (α is inside b) or "paper" (b is a
    bias-corrected mean).

    Examples:
        >>> weight = np.zeros(1)
        >>> SGD(weight, lr=0.1, momentum=0.9, nesterov=True).step(np.ones(1))
        >>> weight
        array([-0.19])
    """

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        variant: str = "torch",
        momentum_schedule: MomentumSchedule = None,
    ) -> None:
        scheduled = momentum_schedule is not None
        has_momentum = bool(momentum) or scheduled
        (require_below_one if variant == "paper" else require_non_negative)(momentum=momentum)
        if (nesterov or dampening) and not has_momentum:
            raise ValueError("nesterov and dampening need a momentum or a momentum_schedule")
        if dampening and (nesterov or variant != "torch"):
            raise ValueError("only the classical momentum of variant 'torch' has dampening")
        rule = rules.Momentum(has_momentum=has_momentum, nesterov=nesterov, variant=variant, scheduled=scheduled)
        hyper = Hyper(lr, momentum, weight_decay=weight_decay, dampening=dampening)
        super().__init__(params, Step(rule, maximize=maximize), hyper, momentum_schedule)


class NAG(Optimizer):
    """Nesterov's accelerated gradient as Sutskever et al. (2013) write it: equations 4 to 6 of Dozat (2016).

        g = ∇f(θ − μ_t·m)        m = μ_t·m + α·g        θ −= m

    `step` takes the function ∇f, because the gradient is not taken at the weights.

    Examples:
        >>> weight = np.ones(1)
        >>> optimizer = NAG(weight, lr=0.1, momentum=0.9)
        >>> for _ in range(2):
        ...     optimizer.step(lambda x: x)  # the gradient of x² / 2
        >>> weight
        array([0.729])
    """

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        variant: str = "sutskever",
        momentum_schedule: MomentumSchedule = None,
    ) -> None:
        require_non_negative(momentum=momentum)
        if variant != "sutskever":
            raise ValueError(f"NAG has only variant 'sutskever'; for {variant!r} use SGD(nesterov=True)")
        rule = rules.Momentum(variant=variant, scheduled=momentum_schedule is not None)
        hyper = Hyper(lr, momentum, weight_decay=weight_decay)
        super().__init__(params, Step(rule, maximize=maximize, looks_ahead=True), hyper, momentum_schedule)

    def point_ahead(self) -> Any:
        """θ − μ_t·m, as new arrays in the form of `params`."""
        if self._schedule is not None:
            self._stage_momenta(self._schedule)
        momenta = [self._hyper.beta if self._schedule is None else float(slot.momenta[0]) for slot in self._slots]
        return self._arranged(
            [
                np.asarray(look_ahead(slot.view, slot.state["momentum_buffer"], mu))
                for slot, mu in zip(self._slots, momenta, strict=True)
            ]
        )

    def step(self, grads: Callable[[Any], Any]) -> None:
        """Take one step. `grads` is called once, with `point_ahead()`, and returns the gradients there."""
        if not callable(grads):
            raise TypeError("NAG.step takes a function that returns the gradients at the point that it is given")
        super().step(grads(self.point_ahead()))
