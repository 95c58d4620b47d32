"""RMSprop."""

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov import rules

from ._optimizer import FusedOptimizer
from ._recipe import Extras, Group


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """RMSprop (Tieleman and Hinton, 2012), in place of `torch.optim.RMSprop`.

        n = ν·n + (1 − ν)·g²        b = μ·b + g / (√n + ε)        θ −= α·b

    `variant` is "torch" (as above), "keras" or "optax" (ε is under the root, and α is inside b) or "paper"
    (n is divided by 1 − ν^t, and there is no momentum). `FusedOptimizer` has the other keywords.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> RMSprop([weight], lr=0.1, variant="paper").step()
        >>> round(weight.item(), 5)
        -0.1
    """

    _required_keys = ("lr", "alpha", "eps")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        torch.optim.RMSprop.__init__(
            self, params, lr, alpha, eps, weight_decay, momentum, centered, capturable, foreach, maximize,
            differentiable,
        )  # fmt: skip
        self._adopt(extras, fused)

    def _rule(self, group: Group, **common: Any) -> rules.Rule:
        centered, has_momentum = self._rule_options(group)
        rule = rules.RMSprop(centered=centered, has_momentum=has_momentum or common["scheduled"], **common)
        if rule.variant == "paper" and not group["alpha"] < 1:
            raise ValueError(f"the paper's RMSprop divides by 1 − alpha^t, so alpha cannot be {group['alpha']}")
        return rule

    def _rule_options(self, group: Group) -> tuple[Any, ...]:
        return bool(group["centered"]), bool(group["momentum"] > 0)

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        ema_decay = group.get("ema_decay") or 0.0
        return group["lr"], group["momentum"], group["alpha"], group["eps"], group["weight_decay"], 0.0, 0.0, ema_decay
