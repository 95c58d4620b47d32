"""NAdam, NAdamW and NAdamax."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov.rules import Rule, adaptive
from nesterov.schedules import TORCH_DECAY

from ._adam import TwoMomentOptimizer
from ._configuration import configurable
from ._engine.recipe import Group
from ._groups import Extras


class NAdam(TwoMomentOptimizer, torch.optim.NAdam):
    """Adam with Nesterov momentum (Dozat, 2016), in place of `torch.optim.NAdam`.

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²        P_t = μ_1 ··· μ_t
        N = μ_{t+1}·m / (1 − P_{t+1}) + (1 − μ_t)·g / (1 − P_t)
        θ −= α · N / (√(n / (1 − ν^t)) + ε)

    `variant` is one of these. `FusedOptimizer` has the other keywords.

    - "torch": μ_t = β·(1 − ½·0.96^(t·momentum_decay)).
    - "keras": μ_t = β·(1 − ½·0.96^t).
    - "optax": μ_t = β.
    - "paper": Algorithm 2. μ_t = β, m decays with μ_t, and n has one more factor of ν under the root.
    - "algoperf": N = (β·m + (1 − β)·g) / (1 − β^t).

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> NAdam([weight], lr=1.0, variant="paper").step()
        >>> round(weight.item(), 5)
        -1.47442
    """

    _rule = adaptive.adam

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = TORCH_DECAY,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        torch.optim.NAdam.__init__(
            self, params, lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay,
            foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable,
        )  # fmt: skip
        self._adopt(extras, fused)

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = super()._rule_for(group)
        return rule, keywords | {"nesterov": True}

    def _stock_state(self, group: Group, held: dict[str, Any]) -> dict[str, Any]:
        if not held or "mu_product" in self._read({**group}).recipe.buffers.scalars:
            return held
        return held | {"mu_product": group["betas"][0] ** held["step"]}


class NAdamW(NAdam):
    """The NAdamW of AlgoPerf (Dahl et al., 2023) and timm, which is not torch's NAdam with decoupled decay.

        m = β·m + (1 − β)·g        n = ν·n + (1 − ν)·g²
        θ −= α·λ·θ + α · (β·m + (1 − β)·g) / (1 − β^t) / (√(n / (1 − ν^t)) + ε)

    `variant` is "algoperf", or any other of `NAdam`'s.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> NAdamW([weight], lr=1.0).step()
        >>> round(weight.item(), 5)
        -1.9
    """

    _default_variant = "algoperf"
    _fixed_options: ClassVar[Group] = {"decoupled_weight_decay": True}

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        self._refuse_unknown(extras)
        super().__init__(
            params, lr, betas, eps, weight_decay, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused, **self._fixed_options, **extras,
        )  # fmt: skip

    def _variant_of_stock(self, saved: Group, current: Group) -> str | None:
        """The moments of AdamW, or of timm, suit any variant. NAdam's go on as they began."""
        return "torch" if "momentum_decay" in saved else current.get("variant")


class NAdamax(NAdam):
    """Adamax with Nesterov momentum, as Dozat (2016) suggests. Its arguments, variants and N are `NAdam`'s.

        u = max(ν·u, |g|)        θ −= α · N / (u + ε)

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> NAdamax([weight], lr=1.0, variant="paper").step()
        >>> round(weight.item(), 5)
        -1.47368
    """

    _rule = adaptive.adamax
