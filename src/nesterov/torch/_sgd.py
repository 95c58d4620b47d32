"""SGD with momentum, and Nesterov's accelerated gradient with a true look-ahead."""

from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov.kernels.buffers import Counting
from nesterov.rules import Rule
from nesterov.rules.momentum import nag, point_ahead, sgd

from ._configuration import configurable
from ._engine.recipe import Group, Sparse, all_params
from ._groups import Extras, Traits
from ._optimizer import FusedOptimizer
from ._shifter import Shifter
from ._weights import restoring


class BufferedOptimizer(FusedOptimizer):
    """What a momentum buffer sums depends on the variant, so torch's can be exchanged only with some."""

    _variants_like_torch: ClassVar[tuple[str, ...]] = ("torch",)

    def _sums_as_torch(self, group: Group) -> bool:
        has_buffer = bool(self._read({**group}).recipe.buffers.moments.get("momentum_buffer"))
        return not has_buffer or (group.get("variant") or "torch") in self._variants_like_torch

    def _stock_state(self, group: Group, held: dict[str, Any]) -> dict[str, Any]:
        if not self._sums_as_torch(group):
            raise ValueError(
                f"torch would misread the momentum of variant {group['variant']!r}. For a checkpoint with float "
                "state, set each group's state_dtype to torch.float32 and call state_dict()"
            )
        return held

    def _from_stock(self, group: Group, held: dict[str, Any]) -> dict[str, Any]:
        if "momentum_buffer" in held and not self._sums_as_torch(group):
            raise ValueError(
                f"variant {group['variant']!r} would misread the checkpoint's momentum, which is torch's. To go on "
                "with torch's rule, construct the optimizer without a variant"
            )
        return held


class SGD(BufferedOptimizer, torch.optim.SGD):
    """Gradient descent with classical (Polyak, 1964) or Nesterov momentum, in place of `torch.optim.SGD`.

        variant           buffer                      classical              nesterov=True
        "torch", "optax"  b = μ·b + g                 θ −= α·b               θ −= α·(g + μ·b)
        "keras"           v = μ·v − α·g               θ += v                 θ += μ·v − α·g
        "sutskever"       m = μ_t·m + α·g             θ −= m                 θ −= μ_{t+1}·m + α·g
        "paper"           m = μ_t·m + (1 − μ_t)·g     θ −= α·m / (1 − P_t)   θ −= α·N

    P and N are those of `NAdam`. `FusedOptimizer` has the other keywords.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> SGD([weight], lr=0.1, momentum=0.9, nesterov=True).step()
        >>> round(weight.item(), 5)
        -0.19
    """

    _rule = sgd
    _required_keys = ("lr", "momentum", "dampening")
    _variants_like_torch = ("torch", "optax")

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        if extras.get("momentum_schedule") and nesterov and not momentum:
            momentum = 0.9  # the schedule replaces it, but torch insists on one
        torch.optim.SGD.__init__(
            self, params, lr, momentum, dampening, weight_decay, nesterov, maximize=maximize, foreach=foreach,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip
        self._adopt(extras)

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = super()._rule_for(group)
        for name in keywords.keys() & {"momentum", "dampening"}:
            keywords[name] = keywords[name] or None
        return rule, keywords

    def _traits(self, group: Group) -> Traits:
        may_skip = group.get("max_grad_norm") is not None or group.get("fused")
        dampens = group["dampening"] and group["momentum"] and group.get("momentum_schedule") is None
        decays = isinstance(group["weight_decay"], Tensor) or group["weight_decay"]
        return Traits(
            Counting.UNTIL_BEGUN if dampens and not may_skip else Counting.IF_READ,
            sparse=Sparse.AS_ZEROS if decays else Sparse.AT_REST,
            restarts_repeats=True,
        )


class NAG(SGD):
    """Nesterov's accelerated gradient as Sutskever et al. (2013) write it: equations 4 to 6 of Dozat (2016).

        g = ∇f(θ − μ_t·m)        m = μ_t·m + α·g        θ −= m

    `step` needs a closure, which it calls with the weights moved to the point ahead. That takes a copy of the
    weights. `SGD(nesterov=True, variant="sutskever")` follows the same path with no closure, by storing the
    point ahead in place of θ.

    Examples:
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = NAG([weight], lr=0.1, momentum=0.9)
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = weight.square().sum() / 2
        ...     loss.backward()
        ...     return loss
        >>> losses = [optimizer.step(closure) for _ in range(2)]
        >>> round(weight.item(), 5)
        0.729
    """

    _rule = nag
    _default_variant = "sutskever"
    _fixed_options: ClassVar[Group] = {"nesterov": False}

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        self._refuse_unknown(extras)
        super().__init__(params, lr, momentum, weight_decay=weight_decay, maximize=maximize, **extras)

    def _start(self) -> None:
        super()._start()
        self._shifter = Shifter(point_ahead, lambda param, _: param.requires_grad, is_lasting=False)

    @torch.compiler.disable
    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            if self._is_creating_state():
                return None
            raise RuntimeError("NAG.step needs a closure that computes the loss and calls backward()")
        with restoring([param for param in all_params(self.param_groups) if param.requires_grad]):
            self._shifter.shift(self, self.param_groups, lambda group: self._keywords(group)[1])
            return super()._evaluate(closure)
