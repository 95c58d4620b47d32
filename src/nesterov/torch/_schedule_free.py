"""Schedule-Free AdamW and SGD, with the groups, state and modes of the package `schedulefree`."""

import math
from abc import abstractmethod
from functools import partial
from types import SimpleNamespace
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nesterov.kernels.buffers import Counting
from nesterov.kernels.gpu import is_capturing
from nesterov.rules import Rule
from nesterov.rules.schedule_free import pace, paced, schedule_free_adamw, schedule_free_sgd, switch, way_to

from ._configuration import configurable
from ._engine.conversion import exact_weight, finite
from ._engine.recipe import Group, Reading
from ._groups import Extras, Traits
from ._optimizer import FusedOptimizer
from ._shifter import Shifter

_PROGRESS = {"k": 0, "train_mode": False, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
_ON_NUMBERS = SimpleNamespace(maximum=max, where=lambda condition, one, other: one if condition else other)


class ScheduleFreeOptimizer(FusedOptimizer):
    """As in `schedulefree`, a group counts its steps as a whole, and on the host."""

    _default_variant, _follows_torch = None, False
    _required_keys = ("lr", "k", "train_mode", "weight_sum", "lr_max")

    def _begin(self, params: ParamsT, own: Group, extras: Extras) -> None:
        torch.optim.Optimizer.__init__(self, params, own | _PROGRESS)
        self._adopt(extras)

    def _start(self) -> None:
        super()._start()
        self._switcher = Shifter(switch, lambda _, held: "z" in held, is_lasting=True)

    @abstractmethod
    def _momenta(self, group: Group) -> dict[str, Any]:
        """The keywords in which SGD and AdamW differ."""

    def _traits(self, group: Group) -> Traits:
        return Traits(Counting.IF_READ, corrects=True)

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        now = _after_a_step(group)
        own: Group = {name: group[name] for name in ("weight_decay", "cautious_decay") if name in group}
        return paced, {
            "lr": now["scheduled_lr"],
            "share": now["share"],
            "count": now["k"],
            **self._momenta(group),
            **own,
        }

    def _read(self, group: Group) -> Reading:
        return super()._read(group)._replace(copy=None)  # the pace changes with `lr`, so nothing can be reused

    def _check_group(self, group: Group) -> None:
        self._rule.check({name: group[name] for name in self._rule.keywords if name in group})
        if not (type(group["k"]) is int and group["k"] >= 0 and 0 <= group["weight_sum"] < math.inf):
            raise ValueError(f"k and weight_sum cannot be {group['k']!r} and {group['weight_sum']!r}")
        if group.get("ema_decay") is not None:
            raise ValueError("Schedule-Free's weights are an average already; leave ema_decay out")
        if any(param.dtype == torch.float16 for param in group.get("params", ())):
            raise ValueError("float16 weights are too coarse for Schedule-Free's average; use bfloat16 or float32")

    def add_param_group(self, param_group: Group) -> None:
        if self._is_constructed and self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        super().add_param_group(param_group)

    def train(self) -> None:
        """Put the point at which gradients are taken into the parameters. Call it before the first step too."""
        self._switch(trains=True)

    def eval(self) -> None:
        """Put the average into the parameters, to evaluate or to ship it."""
        self._switch(trains=False)

    @torch.compiler.disable
    def _switch(self, trains: bool) -> None:
        self._require_training_weights("what train() and eval() do would be discarded")
        if groups := [group for group in self.param_groups if group["train_mode"] != trains]:
            self._switcher.shift(
                self,
                groups,
                lambda group: {"momentum": self._momenta(group)["momentum"], "trains": trains},
                first=lambda _: [group.update(train_mode=trains) for group in groups],
            )

    def _is_creating_state(self) -> bool:
        return super()._is_creating_state() and not any(g["train_mode"] or g["k"] for g in self.param_groups)

    def _evaluate(self, closure: Any) -> Any:
        if not all(group["train_mode"] for group in self.param_groups) and not self._is_creating_state():
            self._require_own_tensors("Schedule-Free")  # under DeepSpeed, train() would not help
            raise RuntimeError("step() was called while the optimizer is not in train mode; call optimizer.train()")
        return super()._evaluate(closure)

    def _update(self, **how: Any) -> None:
        self._require_own_tensors("Schedule-Free")
        if any(is_capturing(group["params"][0].device) for group in self.param_groups if group["params"]):
            raise RuntimeError("Schedule-Free counts its steps on the host, so they cannot be captured")
        advancing = [] if self._is_creating_state() else self.param_groups
        super()._update(first=partial(_advance, advancing), **how)

    def _find_averages(self) -> dict[Tensor, Tensor]:
        averages = {}
        for group in self.param_groups:
            for param in group["params"]:
                if "z" in (held := self.state.get(param, {})):
                    average = averages[param] = exact_weight(param, held, held["z"].dtype.to_real())
                    if group["train_mode"]:
                        average -= way_to(False, finite(average), held["z"], self._momenta(group)["momentum"])
        return averages


def _after_a_step(group: Group) -> Group:
    now = SimpleNamespace(k=group["k"] + 1, lr_max=group["lr_max"], weight_sum=group["weight_sum"])
    numbers = (float(group[name]) for name in ("lr", "warmup_steps", "r", "weight_lr_power"))
    now.scheduled_lr, now.share = pace(_ON_NUMBERS, now, now.k, *numbers)
    return vars(now)


def _advance(groups: list[Group], grad_factor: Any) -> None:
    if grad_factor is None or not math.isnan(grad_factor):  # a skipped step leaves no trace
        for group in groups:
            group.update({key: value for key, value in _after_a_step(group).items() if key in _PROGRESS})


class ScheduleFreeAdamW(ScheduleFreeOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024), in place of `schedulefree.AdamWScheduleFree`.

        n = β₂·n + (1 − β₂)·g²        z −= α · (g / (√(n / (1 − β₂^t)) + ε) + λ·y)
        x += c·(z − x)                y = (1 − β₁)·z + β₁·x

    c is this step's share of the sum of t^`r` · (the largest α so far)^`weight_lr_power`. The parameters hold y after
    `train()`, and x after `eval()`, which is how they start. `FusedOptimizer` has the other keywords.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> optimizer = ScheduleFreeAdamW([weight], lr=1.0)
        >>> optimizer.train()
        >>> optimizer.step(), optimizer.step()
        (None, None)
        >>> optimizer.eval()
        >>> round(weight.item(), 5)
        -1.5
    """

    _rule = schedule_free_adamw

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **extras: Unpack[Extras],
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "warmup_steps": warmup_steps}
        self._begin(params, {**own, "r": r, "weight_lr_power": weight_lr_power, "foreach": foreach}, extras)

    def _momenta(self, group: Group) -> dict[str, Any]:
        return {"momentum": group["betas"][0], "nu": group["betas"][1], "eps": group["eps"]}


class ScheduleFreeSGD(ScheduleFreeOptimizer):
    """Schedule-Free SGD, in place of `schedulefree.SGDScheduleFree`.

        z −= α · (g + λ·y)

    x, y and the modes are those of `ScheduleFreeAdamW`, with `momentum` for β₁.

    Examples:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> optimizer = ScheduleFreeSGD([weight], lr=0.5)
        >>> optimizer.train()
        >>> optimizer.step()
        >>> weight.item()
        -0.5
    """

    _rule = schedule_free_sgd

    @configurable
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        **extras: Unpack[Extras],
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "warmup_steps": warmup_steps}
        self._begin(params, {**own, "r": r, "weight_lr_power": weight_lr_power, "foreach": foreach}, extras)

    def _momenta(self, group: Group) -> dict[str, Any]:
        return {"momentum": group["momentum"]}
