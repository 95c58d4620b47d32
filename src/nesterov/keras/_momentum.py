"""SGD and RMSprop."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import keras

from nesterov._renames import Renames
from nesterov.rules.momentum import sgd
from nesterov.rules.rmsprop import rmsprop

from ._drop_in import DropInOptimizer, MomentumSchedule


class MomentumOptimizer(DropInOptimizer):
    def _keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """With a momentum of 0, Keras builds no buffer. One that has been built is kept up."""
        keywords = super()._keywords(arguments)
        self._rule.keywords["momentum"].check(momentum := keywords["momentum"])  # Keras takes no negative one either
        has_buffer = self._state is not None and "momentum_buffer" in self._state.slots
        if isinstance(momentum, Real) and momentum == 0 and not has_buffer:
            keywords["momentum"] = None
        return keywords


@keras.saving.register_keras_serializable("nesterov")
class SGD(MomentumOptimizer):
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

    _rule = sgd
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
        own = {"momentum": momentum, "nesterov": nesterov}
        super().__init__(learning_rate, own, weight_decay, variant, momentum_schedule, kwargs)


@keras.saving.register_keras_serializable("nesterov")
class RMSprop(MomentumOptimizer):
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

    _rule = rmsprop
    _renames = Renames(rho="alpha", epsilon="eps")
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
        own = {"rho": rho, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(learning_rate, own, weight_decay, variant, momentum_schedule, kwargs)
