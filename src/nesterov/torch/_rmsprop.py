"""RMSprop."""

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov.rules import Rule, rmsprop

from ._configuration import configurable
from ._engine.recipe import Group
from ._groups import Extras
from ._sgd import BufferedOptimizer


class RMSprop(BufferedOptimizer, torch.optim.RMSprop):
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

    _rule = rmsprop.rmsprop
    _required_keys = ("lr", "alpha", "eps")

    @configurable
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

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = super()._rule_for(group)
        return rule, keywords | {"momentum": group["momentum"] if group["momentum"] > 0 else None}
