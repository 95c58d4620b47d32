"""Adam, AdamW and Adamax."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov.rules import Rule, adaptive

from ._configuration import configurable
from ._engine.recipe import Group, Sparse
from ._groups import Extras, Traits
from ._optimizer import FusedOptimizer


class TwoMomentOptimizer(FusedOptimizer):
    _required_keys = ("lr", "betas", "eps")

    def _from_stock(self, group: Group, held: dict[str, Any]) -> dict[str, Any]:
        """torch's mean has decayed with β, so β^t corrects it wherever a product of momenta is meant to."""
        if "mu_product" in held and group.get("variant") != "paper":
            return held
        return held | {"mu_product": float(group["betas"][0]) ** float(held.get("step", 0))}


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

    _rule = adaptive.adam

    @configurable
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

    @configurable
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


class SparseAdam(TwoMomentOptimizer, torch.optim.SparseAdam):
    """Adam on just the rows that a sparse gradient names, in place of `torch.optim.SparseAdam`.

    It is `Adam(variant="keras", lazy=True)`, which also takes dense gradients. `FusedOptimizer` has the keywords
    for storage, clipping and averaging.

    Examples:
        >>> table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        >>> table(torch.tensor([1])).sum().backward()
        >>> SparseAdam(table.parameters(), lr=0.5).step()
        >>> table.weight.detach().round(decimals=4).flatten()
        tensor([ 0.0000, -0.5000,  0.0000])
    """

    _rule = adaptive.adam

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        if "variant" in extras or "lazy" in extras:
            raise TypeError("SparseAdam is always lazy and has one variant; Adam takes variant= and lazy=")
        torch.optim.SparseAdam.__init__(self, params, lr, betas, eps, maximize)
        self._adopt(extras)

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = super()._rule_for(group)
        return rule, keywords | {"variant": "keras"}

    def _traits(self, group: Group) -> Traits:
        return Traits(step_dtype="float64", sparse=Sparse.LAZY, takes_dense=False)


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

    _rule = adaptive.adamax

    @configurable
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
