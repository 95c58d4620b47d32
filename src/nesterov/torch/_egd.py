"""Equilibrated gradient descent."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Unpack

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import ParamsT

from nesterov.rules import Rule
from nesterov.rules.egd import Equilibrated

from ._egd_probes import Probe, measure
from ._optimizer import FusedOptimizer
from ._plan import staged
from ._recipe import Extras, Group
from ._sharding import has_other_processes
from ._views import real

_CONTRACT = "EGD.step needs a closure that returns the loss without calling backward()"


class EGD(FusedOptimizer):
    """Equilibrated gradient descent (Dauphin, de Vries and Bengio, 2015), with the momentum of Dozat (2016).

        now and then:  z ~ N(0, I)        D += (H·z)²        k += 1
        every step:    θ −= α · g / (√(D / k) + damping)

    √(D / k) tends to the norm of each row of the Hessian H. So a direction of slight curvature gets a long step
    whatever the sign of that curvature, which is what it takes to leave a saddle. With `nesterov=True`, `NAdam`'s
    N stands in for g; with `momentum` alone, Adam's corrected mean does.

    `step(closure)` calls the closure once. **The closure computes the loss and returns it, and nothing more**:
    it is LBFGS's without `zero_grad()` and `backward()`. `step` replaces each `.grad`, frees the graph, and
    returns the loss detached.

    Args:
        momentum: By default 0.9 with `nesterov=True`, and otherwise 0.
        weight_decay: An L2 penalty, which counts in both g and H.
        probe_every: Steps from one probe to the next. A probe is another backward pass, and one through that.
        initial_probes: Probes before the first step. After only one, some (H·z)² are near 0 by chance.
        seed: Chooses every z. torch's global random stream is left alone.

    `FusedOptimizer` has the other keywords. `state_dtype` must have at least 32 bits.

    Examples:
        >>> weight = torch.ones(2, requires_grad=True)
        >>> curvatures = torch.tensor([100.0, 0.01])
        >>> optimizer = EGD([weight], lr=0.5)
        >>> for _ in range(30):
        ...     loss = optimizer.step(lambda: (curvatures * weight**2).sum())
        >>> bool(weight.abs().max() < 1e-4)
        True
    """

    _default_variant = "paper"
    _required_keys = ("lr", "damping", "probe_every")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float | None = None,
        damping: float = 1e-4,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        probe_every: int = 20,
        initial_probes: int = 10,
        seed: int = 0,
        **extras: Unpack[Extras],
    ) -> None:
        if momentum is None:
            momentum = 0.9 if nesterov else 0.0
        defaults = {"lr": lr, "momentum": momentum, "damping": damping, "weight_decay": weight_decay}
        probing = {"probe_every": probe_every, "initial_probes": initial_probes, "seed": seed}
        super().__init__(params, {**defaults, "nesterov": nesterov, **probing})
        self._adopt(extras)

    def _reset(self) -> None:
        super()._reset()
        self._probes: list[Probe] = []

    def _rule(self, group: Group, **common: Any) -> Rule:
        _check(group)
        has_momentum = bool(group["momentum"]) or common["scheduled"]
        if group["nesterov"] and not has_momentum:
            raise ValueError("nesterov=True needs a momentum above 0")
        return Equilibrated(has_momentum=has_momentum, nesterov=bool(group["nesterov"]), **common)

    def _rule_options(self, group: Group) -> tuple[Any, ...]:
        return bool(group["momentum"]), bool(group["nesterov"])

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        ema_decay = group.get("ema_decay") or 0.0
        return group["lr"], group["momentum"], 0.0, group["damping"], group["weight_decay"], 0.0, 0.0, ema_decay

    @_disable_dynamo
    def _evaluate(self, closure: Callable[[], Any] | None) -> Tensor:
        if closure is None:
            raise RuntimeError(_CONTRACT)
        if has_other_processes():
            raise RuntimeError("EGD runs in one process: DDP and FSDP do not reduce second derivatives")
        members = [(param, group) for group in self.param_groups for param in group["params"]]
        due = [(param, count) for param, group in members if (count := self._probes_due(param, group))]
        # The fused attention kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if due else nullcontext():
            loss: Tensor = super()._evaluate(closure)
        self._differentiate(loss, keep_graph=bool(due))
        count = max((count for param, count in due if param.grad is not None), default=0)
        self._probes = measure(loss, members, self.state, count) if count else []
        return loss.detach()

    def _probes_due(self, param: Tensor, group: Group) -> int:
        state = self.state.get(param, {})
        if not param.requires_grad:
            return 0
        if not state.get("probes"):
            return int(group["initial_probes"])
        return int(float(state["step"]) - state["probed_at"] >= group["probe_every"])

    def _differentiate(self, loss: Any, keep_graph: bool) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise RuntimeError(f"{_CONTRACT}, as a tensor of one element; this one returned {found}")
        if not loss.requires_grad:
            raise RuntimeError(f"{_CONTRACT}; this loss has no graph, so it was detached or computed under no_grad")
        self.zero_grad()
        try:
            loss.backward(retain_graph=keep_graph)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise RuntimeError(f"{_CONTRACT}; this loss's graph was already freed by a backward()") from error

    @_disable_dynamo
    def _update(self) -> Tensor | None:
        probes, self._probes = self._probes, []
        plan = self._plan = staged(self._plan, self, self.param_groups, self.state)
        factor = self._grad_factor(plan.params, plan.sums_of_squares) if plan.clips else None
        if probes and (factor is None or not factor.isnan()):  # a skipped step leaves no trace
            for param, mean_square, count in probes:
                state = self.state[param]
                state.update(probes=state.get("probes", 0) + count, probed_at=int(state["step"]))
                curvature = real(state["curvature"])
                curvature.lerp_(mean_square.to(curvature.dtype), count / state["probes"])
        plan.run(factor)
        return factor


def _check(group: Group) -> None:
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise ValueError("a tensor lr must have one element")
    for name in ("lr", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} must be at least 0, not {group[name]}")
    if not 0 <= group["momentum"] < 1:
        raise ValueError(f"momentum must lie in [0, 1), not {group['momentum']}")
    if not group["damping"] > 0:
        raise ValueError(f"damping must be positive, since a row of the Hessian can be 0; it is {group['damping']}")
    for name, least in (("probe_every", 1), ("initial_probes", 1), ("seed", 0)):
        if not isinstance(group[name], int) or group[name] < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {group[name]!r}")
    if group.get("state_dtype") in (torch.bfloat16, torch.int8):
        raise ValueError(f"state_dtype={group['state_dtype']} is too coarse for EGD's curvature, which needs 32 bits")
