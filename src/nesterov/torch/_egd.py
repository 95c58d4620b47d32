"""Equilibrated gradient descent."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import ParamsT

from nesterov.rules import Rule
from nesterov.rules.egd import egd

from ._configuration import configurable
from ._egd_probes import Probe, measure
from ._engine.recipe import Group
from ._engine.sharding import has_other_processes
from ._engine.views import numbers_of, real
from ._groups import Extras
from ._optimizer import FusedOptimizer

_CONTRACT = "EGD.step needs a closure that returns the loss without calling backward()"


class EGD(FusedOptimizer):
    """Equilibrated gradient descent (Dauphin, de Vries and Bengio, 2015), with the momentum of Dozat (2016).

        now and then:  z ~ N(0, I)        D += (H·z)²        k += 1
        every step:    θ −= α · g / (√(D / k) + damping)

    √(D / k) tends to the norm of each row of the Hessian H. So a direction of slight curvature gets a long step
    whatever the sign of that curvature, which is what it takes to leave a saddle. With `nesterov=True`, `NAdam`'s
    N stands in for g; with `momentum` alone, Adam's corrected mean does. Where a row of H is zero, the step is α·g.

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

    _rule = egd
    _default_variant, _follows_torch = "paper", False
    _required_keys = ("lr", "damping", "probe_every")

    @configurable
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

    def _start(self) -> None:
        super()._start()
        self._probes: list[Probe] = []
        self._unused: set[Tensor] = set()  # the parameters that the last loss did not depend on

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = super()._rule_for(group)
        return rule, keywords | {"momentum": group["momentum"] or None}

    def _check_group(self, group: Group) -> None:
        if group.get("lazy"):
            raise ValueError("EGD cannot be lazy, since it does not support sparse gradients")
        for name, least in (("probe_every", 1), ("initial_probes", 1), ("seed", 0)):
            if not isinstance(group[name], int) or group[name] < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {group[name]!r}")

    @torch.compiler.disable
    def _evaluate(self, closure: Callable[[], Any] | None) -> Tensor | None:
        self._probes = []
        if closure is None:
            if self._is_creating_state():
                return None
            raise RuntimeError(_CONTRACT)
        if has_other_processes():
            raise RuntimeError("EGD runs in one process: DDP and FSDP do not reduce second derivatives")
        due = self._probes_due()
        expects_probe = not due.keys() <= self._unused
        try:
            return self._probed_loss(closure, due, expects_probe)
        except RuntimeError as error:  # a parameter has come into use, and the loss went through fused attention
            if expects_probe or "derivative for" not in str(error):
                raise
            return self._probed_loss(closure, due, expects_probe=True)

    def _probed_loss(self, closure: Callable[[], Any], due: dict[Tensor, int], expects_probe: bool) -> Tensor:
        # The fused attention kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if expects_probe else nullcontext():
            loss: Tensor = super()._evaluate(closure)
        self._differentiate(loss, keep_graph=bool(due))
        members = [(param, group) for group in self.param_groups for param in group["params"]]
        self._unused = {param for param, _ in members if param.grad is None}
        if count := max((count for param, count in due.items() if param.grad is not None), default=0):
            self._probes = measure(loss, members, self.state, count)
        return loss.detach()

    def _probes_due(self) -> dict[Tensor, int]:
        members = [(p, group) for group in self.param_groups for p in group["params"] if p.requires_grad]
        probed = {p: state for p, _ in members if (state := self.state.get(p, {})).get("probes")}
        steps = dict(zip(probed, numbers_of([state["step"] for state in probed.values()]), strict=True))
        return {
            p: 1 if p in probed else group["initial_probes"]
            for p, group in members
            if p not in probed or steps[p] - probed[p]["probed_at"] >= group["probe_every"]
        }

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

    def _update(self, **how: Any) -> None:
        probes, self._probes = self._probes, []
        super()._update(first=partial(self._record, probes), **how)

    def _record(self, probes: list[Probe], grad_factor: Any) -> None:
        for state in self.state.values():
            if "curvature" in state and "probes" not in state:
                state.update(probes=0, probed_at=0)
        if probes and (grad_factor is None or not math.isnan(grad_factor)):  # a skipped step leaves no trace
            steps = numbers_of([self.state[probe.param]["step"] for probe in probes])
            for (param, mean_square, count), step in zip(probes, steps, strict=True):
                state = self.state[param]
                state.update(probes=state["probes"] + count, probed_at=int(step))
                curvature = real(state["curvature"])
                curvature.lerp_(mean_square.to(curvature.dtype), count / state["probes"])
