"""AdEMAMix."""

from typing import Any

import keras

from nesterov._renames import Renames
from nesterov.rules.ademamix import ademamix

from ._drop_in import MomentumSchedule
from ._optimizer import RuleOptimizer


@keras.saving.register_keras_serializable("nesterov")
class AdEMAMix(RuleOptimizer):
    """AdamW with a second, slow mean of the gradients (Pagliardini, Ablin and Grangier, 2024).

        m = β₁·m + (1 − β₁)·g        s = β₃·s + (1 − β₃)·g        n = β₂·n + (1 − β₂)·g²
        θ −= α·λ·θ + α · (m / (1 − β₁^t) + alpha·s) / (√(n / (1 − β₂^t)) + ε)

    The half-life of s rises over `beta3_warmup` steps, and `alpha` over `alpha_warmup` steps.

    Examples:
        >>> weight = keras.Variable([0.0])
        >>> AdEMAMix(1.0, beta_3=0.99).apply([keras.ops.ones(1)], [weight])
        >>> round(weight.numpy().item(), 3)
        -1.05
    """

    _rule = ademamix
    _renames = Renames(beta_1="betas[0]", beta_2="betas[1]", beta_3="betas[2]", epsilon="eps")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        beta_3: float = 0.9999,
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        epsilon: float = 1e-8,
        weight_decay: float | None = None,
        *,
        momentum_schedule: MomentumSchedule = None,
        **kwargs: Any,
    ) -> None:
        own = {
            "beta_1": beta_1, "beta_2": beta_2, "beta_3": beta_3, "alpha": alpha, "beta3_warmup": beta3_warmup,
            "alpha_warmup": alpha_warmup, "epsilon": epsilon, "weight_decay": weight_decay,
            "momentum_schedule": momentum_schedule,
        }  # fmt: skip
        super().__init__(learning_rate, own, **kwargs)
