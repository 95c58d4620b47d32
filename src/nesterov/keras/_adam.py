"""Adam, Adamax and their Nesterov forms."""

from typing import Any

import keras

from nesterov._renames import Renames
from nesterov.rules import adaptive

from ._drop_in import DropInOptimizer, MomentumSchedule

_NESTEROV = {"nesterov": True}


class TwoMomentOptimizer(DropInOptimizer):
    _renames = Renames(beta_1="betas[0]", beta_2="betas[1]", epsilon="eps")
    _slot_names = (
        {"exp_avg": "momentum", "exp_avg_sq": "velocity", "exp_inf": "norm"},
        {"max_exp_avg_sq": "velocity_hat"},
    )

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
        *,
        variant: str = "keras",
        momentum_schedule: MomentumSchedule = None,
        **kwargs: Any,
    ) -> None:
        own = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(learning_rate, own, weight_decay, variant, momentum_schedule, kwargs)


@keras.saving.register_keras_serializable("nesterov")
class Adam(TwoMomentOptimizer):
    """Adam (Kingma and Ba, 2015), in place of `keras.optimizers.Adam`.

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²
        θ −= α · √(1 − ν^t) / (1 − β^t) · m / (√n + ε)

    `variant` is "keras" (as above), or "torch", "optax" or "paper" (ε is added after the bias correction).
    `momentum_schedule` maps the step t = 1, 2, ..., as a tensor, to μ_t.

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> Adam(0.1).apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -0.1
    """

    _rule = adaptive.adam

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay: float | None = None,
        *,
        variant: str = "keras",
        momentum_schedule: MomentumSchedule = None,
        **kwargs: Any,
    ) -> None:
        own = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
        DropInOptimizer.__init__(self, learning_rate, own, weight_decay, variant, momentum_schedule, kwargs)


@keras.saving.register_keras_serializable("nesterov")
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), in place of `keras.optimizers.AdamW`.

        θ −= α·λ·θ + `Adam`'s step

    Examples:
        >>> weight = keras.Variable([1.0])
        >>> AdamW(0.1, weight_decay=0.5).apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        0.85
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        if weight_decay is None:
            raise ValueError("AdamW needs a weight_decay; without one, use Adam")
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, **kwargs)


@keras.saving.register_keras_serializable("nesterov")
class Adamax(TwoMomentOptimizer):
    """Adam with the infinity norm (Kingma and Ba, 2015), in place of `keras.optimizers.Adamax`.

        m = β·m + (1 − β)·g        u = max(ν·u, |g|)        θ −= α · m / (1 − β^t) / (u + ε)

    `variant` is "keras" (as above), or "torch" or "optax" (ε is added to |g|).

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> Adamax(0.1).apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -0.1
    """

    _rule = adaptive.adamax


@keras.saving.register_keras_serializable("nesterov")
class Nadam(TwoMomentOptimizer):
    """Adam with Nesterov momentum (Dozat, 2016), in place of `keras.optimizers.Nadam`.

        N = μ_{t+1}·m / (1 − P_{t+1}) + (1 − μ_t)·g / (1 − P_t)        P_t = μ_1 ··· μ_t
        θ −= α · N / (√(n / (1 − ν^t)) + ε)

    `variant` is "keras" (μ_t = β·(1 − ½·0.96^t)), "torch", "optax", "paper" or "algoperf". docs/which-nadam.md
    tells them apart.

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> Nadam(1.0).apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -1.063
    """

    _rule = adaptive.adam
    _fixed_keywords = _NESTEROV


@keras.saving.register_keras_serializable("nesterov")
class Nadamax(TwoMomentOptimizer):
    """Adamax with Nesterov momentum, as Dozat (2016) suggests. Its arguments, variants and N are `Nadam`'s.

        u = max(ν·u, |g|)        θ −= α · N / (u + ε)

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> Nadamax(1.0, variant="paper").apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -1.474
    """

    _rule = adaptive.adamax
    _fixed_keywords = _NESTEROV
