"""SGD and RMSprop."""

from typing import Any

import keras

from nesterov import rules
from nesterov._limits import require_below_one, require_non_negative
from nesterov.rules import Array, Hyper

from ._optimizer import MomentumSchedule, RuleOptimizer


@keras.saving.register_keras_serializable("nesterov")
class SGD(RuleOptimizer):
    """Gradient descent with classical (Polyak, 1964) or Nesterov momentum, in place of `keras.optimizers.SGD`.

        v = μ·v − α·g        θ += v, or with `nesterov`, θ += μ·v − α·g

    `variant` is "keras" (as above), "sutskever" (the last μ is the next step's), "torch" or "optax" (α is
    outside v) or "paper" (v is a bias-corrected mean).

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> SGD(0.1, momentum=0.9, nesterov=True).apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -0.19
    """

    _settings = ("momentum", "nesterov")
    _slot_names = ({"momentum_buffer": "momentum"},)

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float | None = None,
        *,
        variant: str = "keras",
        momentum_schedule: MomentumSchedule = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(variant, momentum_schedule, learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        require_below_one(momentum=momentum)
        self.momentum, self.nesterov = momentum, nesterov
        self._make_rule()

    def _make_rule(self) -> rules.Rule:
        has_momentum = bool(self.momentum) or self.momentum_schedule is not None
        return rules.Momentum(has_momentum=has_momentum, nesterov=self.nesterov, **self._common())

    def _hyper(self, lr: Array) -> Hyper:
        return Hyper(lr, self.momentum)


@keras.saving.register_keras_serializable("nesterov")
class RMSprop(RuleOptimizer):
    """RMSprop (Tieleman and Hinton, 2012), in place of `keras.optimizers.RMSprop`.

        n = ν·n + (1 − ν)·g²        b = μ·b + α·g / √(n + ε)        θ −= b

    `variant` is "keras" or "optax" (as above), "torch" (ε is outside the root, and α outside b) or "paper"
    (ε is outside the root, n is divided by 1 − ν^t, and there is no momentum).

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> RMSprop(0.1, variant="paper").apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -0.1
    """

    _settings = ("rho", "momentum", "epsilon", "centered")
    _slot_names = ({"square_avg": "velocity"}, {"momentum_buffer": "momentum"}, {"grad_avg": "average_gradient"})

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        weight_decay: float | None = None,
        *,
        variant: str = "keras",
        momentum_schedule: MomentumSchedule = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(variant, momentum_schedule, learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        require_below_one(rho=rho, momentum=momentum)
        require_non_negative(epsilon=epsilon)
        self.rho, self.momentum, self.epsilon, self.centered = rho, momentum, epsilon, centered
        self._make_rule()

    def _make_rule(self) -> rules.Rule:
        has_momentum = bool(self.momentum) or self.momentum_schedule is not None
        return rules.RMSprop(centered=self.centered, has_momentum=has_momentum, **self._common())

    def _hyper(self, lr: Array) -> Hyper:
        return Hyper(lr, self.momentum, self.rho, self.epsilon)
