"""Adam, AdamW and Adamax."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov import rules

from ._optimizer import FusedOptimizer
from ._recipe import Extras, Group


class TwoMomentOptimizer(FusedOptimizer):
    _required_keys = ("lr", "betas", "eps")

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        beta, nu = group["betas"]
        decays = group.get("momentum_decay", 0.0), group.get("ema_decay") or 0.0
        return group["lr"], beta, nu, group["eps"], group["weight_decay"], 0.0, *decays


class Adam(TwoMomentOptimizer, torch.optim.Adam):
    """Adam (Kingma and Ba, 2015), in place of `torch.optim.Adam`.

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²
        θ −= α · m / (1 − β^t) / (√(n / (1 − ν^t)) + ε)

    `variant` is "torch" or "paper" (as above), "keras" (ε is added before the bias correction) or "optax"
    (`amsgrad` takes its maximum after the bias correction). `FusedOptimizer` has the other keywords.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> Adam([weight], lr=0.1).step()
        >>> round(weight.item(), 5)
        -0.1
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        torch.optim.Adam.__init__(
            self, params, lr, betas, eps, weight_decay, amsgrad, foreach=foreach, maximize=maximize,
            capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip
        self._adopt(extras)

    def _rule(self, group: Group, **common: Any) -> rules.Rule:
        return rules.Adam(amsgrad=bool(group["amsgrad"]), **common)

    def _rule_options(self, group: Group) -> tuple[Any, ...]:
        return (group["amsgrad"],)


class AdamW(Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), in place of `torch.optim.AdamW`.

        θ −= α·λ·θ + Adam's step

    Examples:
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> AdamW([weight], lr=0.1, weight_decay=0.5).step()
        >>> round(weight.item(), 5)
        0.85
    """

    _fixed_options: ClassVar[Group] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        self._refuse_unknown(extras)
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, foreach=foreach, maximize=maximize,
            capturable=capturable, differentiable=differentiable, fused=fused, **self._fixed_options, **extras,
        )  # fmt: skip


class Adamax(TwoMomentOptimizer, torch.optim.Adamax):
    """Adam with the infinity norm (Kingma and Ba, 2015), in place of `torch.optim.Adamax`.

        m = β·m + (1 − β)·g        u = max(ν·u, |g| + ε)
        θ −= α · m / (1 − β^t) / u

    `variant` is "torch" or "optax" (as above) or "keras" (ε is added to u when dividing). `FusedOptimizer`
    has the other keywords.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> Adamax([weight], lr=0.1).step()
        >>> round(weight.item(), 5)
        -0.1
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        torch.optim.Adamax.__init__(
            self, params, lr, betas, eps, weight_decay, foreach, maximize=maximize,
            differentiable=differentiable, capturable=capturable,
        )  # fmt: skip
        self._adopt(extras, fused)

    def _rule(self, group: Group, **common: Any) -> rules.Rule:
        return rules.Adamax(**common)
