"""SGD with momentum, and Nesterov's accelerated gradient with a true look-ahead."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov import rules
from nesterov.kernels import storage
from nesterov.kernels.plain import TorchOps
from nesterov.kernels.step import Step
from nesterov.rules.momentum import look_ahead

from . import _state, _weights
from ._momenta import momenta
from ._optimizer import FusedOptimizer
from ._recipe import Extras, Group, Recipe


class SGD(FusedOptimizer, torch.optim.SGD):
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

    _required_keys = ("lr", "momentum", "dampening")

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

    def _rule(self, group: Group, **common: Any) -> rules.Rule:
        has_momentum, nesterov, dampened = self._rule_options(group)
        rule = rules.Momentum(has_momentum=has_momentum or common["scheduled"], nesterov=nesterov, **common)
        if dampened and rule.variant != "torch":
            raise ValueError(f"only variant 'torch' has dampening, not {rule.variant!r}")
        if rule.variant == "paper" and not group["momentum"] < 1:
            raise ValueError(f"variant 'paper' keeps a mean, so momentum must be below 1, not {group['momentum']}")
        return rule

    def _rule_options(self, group: Group) -> tuple[Any, ...]:
        return bool(group["momentum"]), bool(group["nesterov"]), bool(group["dampening"])

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        ema_decay = group.get("ema_decay") or 0.0
        return group["lr"], group["momentum"], 0.0, 0.0, group["weight_decay"], group["dampening"], 0.0, ema_decay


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

    _default_variant = "sutskever"
    _fixed_options: ClassVar[Group] = {"nesterov": False}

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

    def _recipe(self, group: Group) -> Recipe:
        recipe = super()._recipe(group)
        rule = recipe.buffers.rule
        if rule.variant != "sutskever":
            raise ValueError(f"NAG has only variant 'sutskever'; for {rule.variant!r}, or its checkpoints, use SGD")
        assert isinstance(recipe.program, Step)
        return replace(recipe, program=replace(recipe.program, looks_ahead=bool(rule.moments)))

    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            raise RuntimeError("NAG.step needs a closure that computes the loss and calls backward()")
        rows = [row for row in self._rows() if row.param.requires_grad and "momentum_buffer" in row.tensors()]
        _state.prepare(rows, self.state)
        with _weights.restoring([row.param for row in rows]):
            with torch.no_grad():
                for row in rows:
                    schedule, stored = row.recipe.schedule, row.operands()
                    mu = self.param_groups[row.group]["momentum"]
                    if schedule is not None:
                        mu = momenta(schedule, [stored["step"]])[0][0]
                    weight = storage.read_weight(TorchOps, stored)
                    m = storage.read_moment(TorchOps, "momentum_buffer", stored, weight.dtype)
                    stored["weight"].copy_(look_ahead(weight, m, mu))
            return super()._evaluate(closure)
