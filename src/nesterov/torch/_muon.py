"""Muon."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from nesterov import rules
from nesterov.rules.muon import MuonMomentum

from ._gate import max_grad_norm
from ._muon_batches import Batch, batches_of, layout_of
from ._muon_gram import COEFFICIENTS
from ._muon_routes import Route, groups_for, matrix_shape, route_of
from ._optimizer import FusedOptimizer
from ._plan import Plan, staged
from ._recipe import Extras, Group, Recipe, recipe_for
from ._sharding import norm_group

_BETA2 = 0.999


class Muon(FusedOptimizer, torch.optim.Muon):
    """Momentum orthogonalised by Newton-Schulz (Jordan et al., 2024), in place of `torch.optim.Muon`.

        m = μ·m + (1 − μ)·g        X = μ·m + (1 − μ)·g, or m without `nesterov`        X /= max(‖X‖, ε)
        `ns_steps` times:  X = a·X + (b·XXᵀ + c·(XXᵀ)²)·X
        θ −= α·λ·θ + α·s·X

    For an r × k matrix, s is √max(1, r/k) if `adjust_lr_fn` is "original", and 0.2·√max(r, k) if it is
    "match_rms_adamw" (Liu et al., 2025).

    Given parameters, it takes only matrices, as torch's does. Given a model, it takes everything, by one of
    these routes. `adjust_lr_fn` then defaults to "match_rms_adamw", so an `lr` that suits AdamW suits them all.

    - "matrix": a 2D weight.
    - "flatten": a convolution's filters, as one matrix with a row for each.
    - "stack": each matrix in the last two dimensions, such as the experts of a mixture.
    - "nadamw": embeddings, biases and norms take `NAdamW`'s step, with `momentum` as its β.

    Args:
        routes: With a model, routes that replace the default ones, by glob pattern of the parameters' names.
            Without one, give a parameter group the key "route". The method `routes()` shows the outcome.
        beta2: The decay of NAdamW's second moment, by default 0.999.

    `FusedOptimizer` has the other keywords.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 2, bias=False))
        >>> optimizer = Muon(model, lr=1e-3, routes={"3.*": "nadamw"})
        >>> model(torch.randn(4, 3, 3, 3)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.routes()
        {'2.weight': 'matrix', '0.weight': 'flatten', '0.bias': 'nadamw', '2.bias': 'nadamw', '3.weight': 'nadamw'}
    """

    _required_keys = ("lr", "momentum", "ns_steps")

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        routes: Mapping[str, Route] | None = None,
        beta2: float | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        if isinstance(params, nn.Module):
            params = groups_for(params, routes or {})
            adjust_lr_fn = "match_rms_adamw" if adjust_lr_fn is None else adjust_lr_fn
        elif routes is not None:
            raise ValueError("routes= matches the names in a model; pass the model, or give each group a 'route'")
        # torch checks its arguments and names the defaults, but would refuse all parameters except matrices.
        stock = torch.optim.Muon(
            [torch.empty(0, 0)], lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn  # type: ignore[arg-type]
        )  # fmt: skip
        torch.optim.Optimizer.__init__(self, params, stock.defaults | ({} if beta2 is None else {"beta2": beta2}))
        if beta2 is not None and "nadamw" not in map(route_of, self.param_groups):
            raise ValueError("beta2 is for the route 'nadamw', which no parameter takes")
        for group in self._groups_by_rule()[0]:
            for param in group["params"]:
                matrix_shape(route_of(group), param.shape)
        self._adopt(extras)

    def routes(self) -> dict[str | int, Route]:
        """Each parameter's route, by its name, or if it has none by its number in the state dict."""
        routes = [route_of(group) for group in self.param_groups for _ in group["params"]]
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        return dict(zip(names or range(len(routes)), routes, strict=True))

    def _reset(self) -> None:
        super()._reset()
        self._batches: list[Batch] = []
        self._batched_for: Any = None

    def _recipe(self, group: Group) -> Recipe:
        _check(group)
        nesterov, scheduled = bool(group["nesterov"]), group.get("momentum_schedule") is not None
        rule: rules.Rule = MuonMomentum(nesterov=nesterov, scheduled=scheduled, variant=group.get("variant") or "torch")
        if route_of(group) == "nadamw":
            rule = rules.Adam(nesterov=nesterov, scheduled=scheduled, variant="algoperf" if nesterov else "torch")
        return replace(recipe_for(rule, {**group, "decoupled_weight_decay": True}), takes_sparse=False)

    def _rule_options(self, group: Group) -> tuple[Any, ...]:
        return group["nesterov"], group.get("route")

    def _numbers(self, group: Group) -> tuple[Any, ...]:
        beta2, ema_decay = group.get("beta2", _BETA2), group.get("ema_decay") or 0.0
        return group["lr"], group["momentum"], beta2, group["eps"], group["weight_decay"], 0.0, 0.0, ema_decay

    def _groups_by_rule(self) -> tuple[list[Group], list[Group]]:
        groups = self.param_groups
        return [g for g in groups if g.get("route") != "nadamw"], [g for g in groups if g.get("route") == "nadamw"]

    @_disable_dynamo
    @torch.no_grad()
    def _update(self) -> Tensor | None:
        plans, factor = self._stage(), None
        if max_grad_norm(self.param_groups) is not None or self._is_scaled():
            params = [param for plan in plans for param in plan.params]
            factor = self._grad_factor(params, lambda: _sums_of_squares(plans, norm_group(params)))
        for batch in self._batches:
            batch.run(factor)
        if self._plan is not None:
            self._plan.run(factor)
        return factor

    def _stage(self) -> list[Plan]:
        """Get every part of the step ready, so that none runs if another cannot."""
        orthogonal, elementwise = self._groups_by_rule()
        first_ordinal = sum(len(group["params"]) for group in elementwise)
        layout = first_ordinal, [*map(layout_of, orthogonal)]
        if layout != self._batched_for:
            self._batches, self._batched_for = batches_of(orthogonal, first_ordinal), None
            self._prepared_rows()
            self._batched_for = layout
        try:
            plans = [batch.stage(self, orthogonal, self.state) for batch in self._batches]
            self._plan = staged(self._plan, self, elementwise, self.state) if elementwise else None
        except RuntimeError:
            self._prepared_rows()  # this names a faulty parameter by its place in the optimizer, not in its batch
            raise
        return plans if self._plan is None else [*plans, self._plan]


def _sums_of_squares(plans: list[Plan], processes: Any) -> tuple[list[Tensor], Any]:
    """As `Plan.sums_of_squares`. A plan may span fewer processes than all of them do, and the others hold copies."""

    def count(group: Any) -> int:
        return 1 if group is None else int(group.size())

    parts = [plan.sums_of_squares() for plan in plans]
    return [part * (count(own) / count(processes)) for sums, own in parts for part in sums], processes


def _check(group: Group) -> None:
    """torch finds some of these faults in the middle of a step, with the same words, and ignores the others."""
    if group["ns_steps"] >= 100:
        raise ValueError("Number of steps must be less than 100 for computational efficiency")
    if not isinstance(group["ns_steps"], int) or group["ns_steps"] < 0:
        raise ValueError(f"ns_steps must be a whole number, not {group['ns_steps']!r}")
    if len(group["ns_coefficients"]) != 3:
        raise ValueError("Coefficients must be a tuple of exactly 3 values")
    if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
        raise ValueError(f"Adjust learning rate function {group['adjust_lr_fn']} is not supported")
    betas = group["momentum"], group.get("beta2", _BETA2)
    if route_of(group) == "nadamw" and not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"on the route 'nadamw', momentum and beta2 must lie in [0, 1); they are {betas}")
