"""AdEMAMix."""

from typing import Unpack

import torch  # noqa: F401  (the example uses it)
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov.rules.ademamix import ademamix

from ._configuration import configurable
from ._groups import Extras
from ._optimizer import FusedOptimizer


class AdEMAMix(FusedOptimizer):
    """AdamW with a second, slow mean of the gradients (Pagliardini, Ablin and Grangier, 2024).

        m = β₁·m + (1 − β₁)·g        s = β₃·s + (1 − β₃)·g        n = β₂·n + (1 − β₂)·g²
        θ −= α·λ·θ + α · (m / (1 − β₁^t) + alpha·s) / (√(n / (1 − β₂^t)) + ε)

    Args:
        beta3_warmup: The steps over which the half-life of s rises, in a straight line, from β₁'s to β₃'s.
        alpha_warmup: The steps over which `alpha` rises from 0. The authors set both to the length of the run.

    `FusedOptimizer` has the other keywords.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> AdEMAMix([weight], lr=1.0, betas=(0.9, 0.999, 0.99)).step()
        >>> round(weight.item(), 5)
        -1.05
    """

    _rule = ademamix
    _default_variant, _follows_torch = None, False
    _required_keys = ("lr", "betas", "alpha")

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        own = {"lr": lr, "betas": betas, "alpha": alpha, "beta3_warmup": beta3_warmup, "alpha_warmup": alpha_warmup}
        usual = {"maximize": maximize, "foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, {**own, "eps": eps, "weight_decay": weight_decay, **usual})
        self._adopt(extras, fused)
