"""SGD with momentum, and Nesterov's accelerated gradient with a true look-ahead."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nesterov.kernels.evaluation import NUMPY, Evaluation
from nesterov.kernels.formula import split
from nesterov.kernels.tracing import STEP, called, on_placeholders
from nesterov.rules.momentum import nag, point_ahead, sgd

from ._optimizer import MomentumSchedule, Optimizer, Weights
from ._slot import Slot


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

    _rule = sgd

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
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        if (nesterov or dampening) and not momentum and momentum_schedule is None:
            raise ValueError("nesterov and dampening need a momentum or a momentum_schedule")
        if dampening and nesterov:
            raise ValueError("only classical momentum has dampening")
        super().__init__(
            params, maximize, lr=lr, momentum=momentum or None, dampening=dampening or None, weight_decay=weight_decay,
            nesterov=nesterov, variant=variant, momentum_schedule=momentum_schedule, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
        )  # fmt: skip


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

    _rule = nag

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
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, momentum=momentum, weight_decay=weight_decay, variant=variant,
            momentum_schedule=momentum_schedule, look_ahead=look_ahead, look_ahead_decay=look_ahead_decay,
            state_dtype=state_dtype,
        )  # fmt: skip

    def point_ahead(self) -> Any:
        """θ − μ_t·m, as new arrays in the form of `params`."""
        formula, numbers, functions = split(point_ahead, self._keywords)
        settings = {operand.name: number for operand, number in zip(formula.settings(), numbers, strict=True)}

        def ahead(slot: Slot) -> Any:
            t, m = int(slot.state["step"]) + 1, slot.moment("momentum_buffer")
            momenta = {name: value for name, (value,) in called(formula, functions, [t]).items()}
            inputs = {**settings, **momenta, **slot.state, "momentum_buffer": m, STEP.name: t}
            shift = on_placeholders(formula, m.real.dtype.name).change.node
            return np.asarray(slot.view - Evaluation(NUMPY, lambda operand: inputs[operand.name])(shift))

        return self._arranged([*map(ahead, self._slots)])

    def step(self, grads: Callable[[Any], Any]) -> None:
        """Take one step. `grads` is called once, with `point_ahead()`, and returns the gradients there."""
        if not callable(grads):
            raise TypeError("NAG.step takes a function that returns the gradients at the point that it is given")
        super().step(grads(self.point_ahead()))
