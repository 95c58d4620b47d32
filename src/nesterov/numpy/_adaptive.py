"""The optimizers that scale each element's step by the size of its gradients."""

import numpy as np  # noqa: F401  (the examples use it)

from nesterov.rules.adaptive import adam, adamax
from nesterov.rules.ademamix import ademamix
from nesterov.rules.rmsprop import rmsprop
from nesterov.schedules import TORCH_DECAY

from ._optimizer import MomentumSchedule, Optimizer, Weights


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²
        θ −= α · m / (1 − β^t) / (√(n / (1 − ν^t)) + ε)

    `variant` is "torch" or "paper" (as above), "keras" (ε is added before the bias correction) or "optax"
    (`amsgrad` takes its maximum after the bias correction).

    Examples:
        >>> weight = np.zeros(1)
        >>> Adam(weight, lr=0.1).step(np.ones(1))
        >>> weight.round(5)
        array([-0.1])
    """

    _rule = adam

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        variant: str = "torch",
        momentum_schedule: MomentumSchedule = None,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay, variant=variant, momentum_schedule=momentum_schedule,
            cautious_decay=cautious_decay, look_ahead=look_ahead, look_ahead_decay=look_ahead_decay,
            state_dtype=state_dtype,
        )  # fmt: skip


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        θ −= α·λ·θ + Adam's step

    Examples:
        >>> weight = np.ones(1)
        >>> AdamW(weight, lr=0.1, weight_decay=0.5).step(np.ones(1))
        >>> weight.round(5)
        array([0.85])
    """

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        variant: str = "torch",
        momentum_schedule: MomentumSchedule = None,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True,
            variant=variant, momentum_schedule=momentum_schedule, cautious_decay=cautious_decay, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
        )  # fmt: skip


class Adamax(Optimizer):
    """Adam with the infinity norm (Kingma and Ba, 2015).

        m = β·m + (1 − β)·g        u = max(ν·u, |g| + ε)        θ −= α · m / (1 − β^t) / u

    `variant` is "torch" or "optax" (as above) or "keras" (ε is added to u when dividing).

    Examples:
        >>> weight = np.zeros(1)
        >>> Adamax(weight, lr=0.1).step(np.ones(1))
        >>> weight.round(5)
        array([-0.1])
    """

    _rule = adamax

    def __init__(
        self,
        params: Weights,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        variant: str = "torch",
        momentum_schedule: MomentumSchedule = None,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, variant=variant,
            momentum_schedule=momentum_schedule, look_ahead=look_ahead, look_ahead_decay=look_ahead_decay,
            state_dtype=state_dtype,
        )  # fmt: skip


class NAdam(Optimizer):
    """Adam with Nesterov momentum (Dozat, 2016).

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²        P_t = μ_1 ··· μ_t
        N = μ_{t+1}·m / (1 − P_{t+1}) + (1 − μ_t)·g / (1 − P_t)
        θ −= α · N / (√(n / (1 − ν^t)) + ε)

    `variant` is "torch", "keras", "optax", "paper" or "algoperf". docs/which-nadam.md tells them apart.

    Examples:
        >>> weight = np.zeros(1)
        >>> NAdam(weight, lr=1.0, variant="paper").step(np.ones(1))
        >>> weight.round(5)
        array([-1.47442])
    """

    _rule = adam

    def __init__(
        self,
        params: Weights,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = TORCH_DECAY,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        variant: str = "torch",
        momentum_schedule: MomentumSchedule = None,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay, nesterov=True, variant=variant,
            momentum_schedule=momentum_schedule, cautious_decay=cautious_decay, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
        )  # fmt: skip


class NAdamW(NAdam):
    """The NAdamW of AlgoPerf (Dahl et al., 2023) and timm. It takes any other `variant` of `NAdam` too.

        θ −= α·λ·θ + α · (β·m + (1 − β)·g) / (1 − β^t) / (√(n / (1 − ν^t)) + ε)

    Examples:
        >>> weight = np.zeros(1)
        >>> NAdamW(weight, lr=1.0).step(np.ones(1))
        >>> weight.round(5)
        array([-1.9])
    """

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        variant: str = "algoperf",
        momentum_schedule: MomentumSchedule = None,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, decoupled_weight_decay=True, maximize=maximize, variant=variant,
            momentum_schedule=momentum_schedule, cautious_decay=cautious_decay, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
        )  # fmt: skip


class NAdamax(NAdam):
    """Adamax with Nesterov momentum, as Dozat (2016) suggests. Its arguments, variants and N are `NAdam`'s.

        u = max(ν·u, |g|)        θ −= α · N / (u + ε)

    Examples:
        >>> weight = np.zeros(1)
        >>> NAdamax(weight, lr=1.0, variant="paper").step(np.ones(1))
        >>> weight.round(5)
        array([-1.47368])
    """

    _rule = adamax


class AdEMAMix(Optimizer):
    """AdamW with a second, slow mean of the gradients (Pagliardini, Ablin and Grangier, 2024).

        m = β₁·m + (1 − β₁)·g        s = β₃·s + (1 − β₃)·g        n = β₂·n + (1 − β₂)·g²
        θ −= α·λ·θ + α · (m / (1 − β₁^t) + alpha·s) / (√(n / (1 − β₂^t)) + ε)

    The half-life of s rises over `beta3_warmup` steps, and `alpha` over `alpha_warmup` steps.

    Examples:
        >>> weight = np.zeros(1)
        >>> AdEMAMix(weight, lr=1.0, betas=(0.9, 0.999, 0.99)).step(np.ones(1))
        >>> weight.round(5)
        array([-1.05])
    """

    _rule = ademamix

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        momentum_schedule: MomentumSchedule = None,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, betas=betas, alpha=alpha, beta3_warmup=beta3_warmup, alpha_warmup=alpha_warmup,
            eps=eps, weight_decay=weight_decay, momentum_schedule=momentum_schedule, cautious_decay=cautious_decay,
            look_ahead=look_ahead, look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
        )  # fmt: skip


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012).

        n = ν·n + (1 − ν)·g²        b = μ·b + g / (√n + ε)        θ −= α·b

    `variant` is "torch" (as above), "keras" or "optax" (ε is under the root, and α is inside b) or "paper"
    (n is divided by 1 − ν^t, and there is no momentum).

    Examples:
        >>> weight = np.zeros(1)
        >>> RMSprop(weight, lr=0.1, variant="paper").step(np.ones(1))
        >>> weight.round(5)
        array([-0.1])
    """

    _rule = rmsprop

    def __init__(
        self,
        params: Weights,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        variant: str = "torch",
        momentum_schedule: MomentumSchedule = None,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
        state_dtype: str | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum or None,
            centered=centered, variant=variant, momentum_schedule=momentum_schedule, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay, state_dtype=state_dtype,
        )  # fmt: skip
