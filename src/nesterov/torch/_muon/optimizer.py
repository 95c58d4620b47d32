"""Muon."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from nesterov.kernels.buffers import Counting
from nesterov.rules import Rule
from nesterov.rules.adaptive import adam
from nesterov.rules.muon import SHAPE_FACTORS, muon

from .._configuration import configurable
from .._engine.recipe import Group
from .._groups import Extras, Traits
from .._optimizer import FusedOptimizer
from .batches import Orthogonalization
from .newton_schulz import NewtonSchulz, Orthogonalizer
from .polynomials import CLASSIC, QUICK
from .routes import Route, groups_for, matrix_shape, route_of

_BETA2 = 0.999


class Muon(FusedOptimizer, torch.optim.Muon):
    """Momentum orthogonalised by Newton-Schulz (Jordan et al., 2024), in place of `torch.optim.Muon`.

        m = μ·m + (1 − μ)·g        X = μ·m + (1 − μ)·g, or m without `nesterov`        X /= max(‖X‖, ε)
        `ns_steps` times:  X = a·X + (b·XXᵀ + c·(XXᵀ)²)·X
        θ −= α·λ·θ + α·s·X

    For an r × k matrix, s is √max(1, r/k) if `adjust_lr_fn` is "original", 0.2·√max(r, k) if it is
    "match_rms_adamw" (Liu et al., 2025), and √(r/k) if it is "spectral_unclamped".

    Given parameters, it takes only matrices, as torch's does. Given a model, it takes everything, by one of
    these routes. `adjust_lr_fn` then defaults to "match_rms_adamw", so one `lr` serves them all.

    - "matrix": a 2D weight.
    - "flatten": a convolution's filters, as one matrix with a row for each.
    - "stack": each matrix in the last two dimensions, such as the experts of a mixture.
    - "nadamw": embeddings, the output layer, biases and norms take `NAdamW`'s step, with `momentum` as its β and
      no decay.

    Args:
        whole_model: For a framework that hands over parameters. Finds the smallest module that has them all, and goes
            on as if it had been given that model. Groups keep their settings, and are split by route.
        routes: With a model, routes that replace the default ones, by glob pattern of the parameters' names.
            Without one, give a parameter group the key "route". The method `routes()` shows the outcome.
        beta2: The decay of NAdamW's second moment, by default 0.999.
        ns_method: "classic" is the iteration above. "quick" reaches as far in four steps, from a tighter norm and with
            coefficients for each. A model takes "quick" by default, unless `ns_steps` or `ns_coefficients` are given.
        normalize_rows: Divide each row of X by its running root mean square, and keep X's norm (NorMuon).

    `FusedOptimizer` has the other keywords.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 2, bias=False))
        >>> optimizer = Muon(model, lr=1e-3, routes={"2.*": "nadamw"})
        >>> model(torch.randn(4, 3, 3, 3)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.routes()
        {'0.weight': 'flatten', '0.bias': 'nadamw', '2.weight': 'nadamw', '2.bias': 'nadamw', '3.weight': 'nadamw'}
    """

    _rule = muon
    _required_keys = ("lr", "momentum", "ns_steps")
    _chooses_groups, _own_switches = True, ("normalize_rows",)

    @configurable
    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = CLASSIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        whole_model: bool = False,
        routes: Mapping[str, Route] | None = None,
        beta2: float | None = None,
        ns_method: Literal["classic", "quick"] | None = None,
        normalize_rows: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        if not isinstance(routes, Mapping | None):
            raise TypeError(f"routes must map patterns of names to routes, not {routes!r}")
        if isinstance(params, nn.Module) or whole_model:
            params = groups_for(params, routes or {})
            if ns_method is None and _has_classic_settings({"ns_coefficients": ns_coefficients, "ns_steps": ns_steps}):
                params = [_quick_unless_chosen(group) for group in params]
            adjust_lr_fn = "match_rms_adamw" if adjust_lr_fn is None else adjust_lr_fn
        elif routes is not None:
            raise ValueError("routes= matches the names in a model; pass the model, or whole_model=True")
        # torch checks its arguments and names the defaults, but would refuse all parameters except matrices.
        arguments: Any = lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps
        stock = torch.optim.Muon([torch.empty(0, 0)], *arguments)
        added = {"beta2": beta2, "ns_method": ns_method, "normalize_rows": normalize_rows or None}
        defaults = stock.defaults | {"adjust_lr_fn": adjust_lr_fn} | {k: v for k, v in added.items() if v is not None}
        torch.optim.Optimizer.__init__(self, params, defaults)
        if beta2 is not None and "nadamw" not in map(route_of, self.param_groups):
            raise ValueError("beta2 is for the route 'nadamw', which no parameter takes")
        if extras.pop("lazy", False):  # a matrix is orthogonalised whole, so only tables can be lazy
            tables = [group for group in self.param_groups if route_of(group) == "nadamw"] or self.param_groups
            for group in tables:
                group.setdefault("lazy", True)
        self._adopt(extras)

    def routes(self) -> dict[str | int, Route]:
        """Each parameter's route, by its name, or if it has none by its number in the state dict."""
        routes = [route_of(group) for group in self.param_groups for _ in group["params"]]
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        return dict(zip(names or range(len(routes)), routes, strict=True))

    def _start(self) -> None:
        super()._start()
        self._orthogonalizer = Orthogonalizer()

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = super()._rule_for(group)
        if route_of(group) != "nadamw":
            polynomials = QUICK if _is_quick(group) else (tuple(group["ns_coefficients"]),) * group["ns_steps"]
            function = Orthogonalization(
                route_of(group),
                group["adjust_lr_fn"],
                NewtonSchulz(polynomials, float(group["eps"])),
                bool(group.get("normalize_rows")),
                self._orthogonalizer,
            )
            return rule, keywords | {"orthogonalize": function}
        betas = keywords.pop("momentum"), group.get("beta2", _BETA2)
        variant = "algoperf" if group["nesterov"] else "torch"
        return adam, keywords | {
            "betas": betas,
            "eps": group["eps"],
            "decoupled_weight_decay": True,
            "variant": variant,
        }

    def _traits(self, group: Group) -> Traits:
        return Traits(Counting.ALWAYS if route_of(group) == "nadamw" else Counting.IF_READ)

    def _check_group(self, group: Group) -> None:
        """torch finds some of these faults in the middle of a step, with the same words, and ignores the others."""
        if not isinstance(group["ns_steps"], int) or group["ns_steps"] < 0:
            raise ValueError(f"ns_steps must be a whole number, not {group['ns_steps']!r}")
        if group["ns_steps"] >= 100:
            raise ValueError("Number of steps must be less than 100 for computational efficiency")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError("Coefficients must be a tuple of exactly 3 values")
        if group.get("ns_method") not in (None, "classic", "quick"):
            raise ValueError(f"ns_method must be 'classic' or 'quick', not {group['ns_method']!r}")
        if not isinstance(group.get("normalize_rows", False), bool):
            raise TypeError(f"normalize_rows must be True or False, not {group['normalize_rows']!r}")
        if group["adjust_lr_fn"] not in SHAPE_FACTORS:
            remedy = f"choose adjust_lr_fn from {', '.join(map(str, SHAPE_FACTORS))}"
            raise ValueError(f"Adjust learning rate function {group['adjust_lr_fn']} is not supported; {remedy}")
        muon.keywords["variant"].check(group.get("variant") or "torch")
        betas = group["momentum"], group.get("beta2", _BETA2)
        if route_of(group) != "nadamw":
            for param in group.get("params", ()):
                matrix_shape(route_of(group), param.shape)
        elif not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"on the route 'nadamw', momentum and beta2 must lie in [0, 1); they are {betas}")


def _has_classic_settings(group: Group) -> bool:
    return (tuple(group["ns_coefficients"]), group["ns_steps"]) == (CLASSIC, 5)


def _quick_unless_chosen(group: Group) -> Group:
    is_settled = route_of(group) == "nadamw" or group.keys() & {"ns_method", "ns_steps", "ns_coefficients"}
    return group if is_settled else group | {"ns_method": "quick"}


def _is_quick(group: Group) -> bool:
    if group.get("ns_method") == "quick" and not _has_classic_settings(group):
        raise ValueError("ns_method='quick' has its own steps and coefficients; to set them, pass ns_method='classic'")
    return group.get("ns_method") == "quick"
