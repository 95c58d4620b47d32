"""Schedule-Free AdamW and SGD, and their two modes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from nesterov.kernels.evaluation import NUMPY
from nesterov.kernels.whole import holding_signals
from nesterov.rules.schedule_free import check_precision, schedule_free_adamw, schedule_free_sgd, way_to

from ._memory import Array
from ._optimizer import Optimizer, Weights
from ._slot import Slot

_MODE = "train_mode"


class ScheduleFreeOptimizer(Optimizer):
    _trains = False

    def __init__(self, params: Weights, maximize: bool, **keywords: Any) -> None:
        super().__init__(params, maximize, **keywords)
        for slot in self._slots:
            check_precision(f"weight {slot.key!r}", slot.dense.dtype.name)

    def train(self) -> None:
        """Put the point at which gradients are taken into the weights. Call it before the first step too."""
        self._switch(trains=True)

    def eval(self) -> None:
        """Put the average into the weights, to evaluate or to ship it."""
        self._switch(trains=False)

    def _switch(self, trains: bool) -> None:
        with self._lock():
            if trains == self._trains:
                return
            stepped = [slot for slot in self._slots if slot.state["step"]]
            for slot in stepped:
                if not slot.weight.flags.writeable:
                    raise ValueError(f"weight {slot.key!r} has become read-only, so the mode cannot change")
            holding_signals(partial(self._move, stepped, trains))

    def _move(self, slots: list[Slot], trains: bool) -> None:
        momentum = self._keywords["betas"][0] if "betas" in self._keywords else self._keywords["momentum"]
        with np.errstate(all="ignore"):
            for slot in slots:
                slot.view -= way_to(trains, NUMPY.operations["finite"](slot.view), slot.state["z"], momentum)
        self._trains = trains

    def step(self, grads: Any) -> None:
        """Take one step, as `Optimizer.step` does. It needs train mode."""
        with self._lock():
            if not self._trains:
                raise RuntimeError("step() was called while the optimizer is not in train mode; call optimizer.train()")
            super().step(grads)

    def state_dict(self) -> dict[str, Array]:
        """A copy of the state, the learning rate and the mode. Save the weights in that same mode."""
        with self._lock():
            return {**super().state_dict(), _MODE: np.array(self._trains)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take the state and the mode, and leave the weights alone. If it does not fit, raise and change nothing."""
        trains = np.asarray(saved.get(_MODE)).tolist()
        if not isinstance(trains, bool):
            raise ValueError(f"the checkpoint's {_MODE} is {trains!r}, but Schedule-Free saves True or False")
        with self._lock():
            super().load_state_dict({name: saved[name] for name in saved if name != _MODE})
            self._trains = trains


class ScheduleFreeAdamW(ScheduleFreeOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024).

        n = β₂·n + (1 − β₂)·g²        z −= α · (g / (√(n / (1 − β₂^t)) + ε) + λ·y)
        x += c·(z − x)                y = (1 − β₁)·z + β₁·x

    c is this step's share of the sum of t^`r` · (the largest α so far)^`weight_lr_power`. The weights hold y after
    `train()`, and x after `eval()`, which is how they start.

    Examples:
        >>> weight = np.zeros(1)
        >>> optimizer = ScheduleFreeAdamW(weight, lr=1.0)
        >>> optimizer.train()
        >>> for _ in range(2):
        ...     optimizer.step(np.ones(1))
        >>> optimizer.eval()
        >>> weight.round(5)
        array([-1.5])
    """

    _rule = schedule_free_adamw

    def __init__(
        self,
        params: Weights,
        lr: float = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps, r=r,
            weight_lr_power=weight_lr_power, cautious_decay=cautious_decay, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay,
        )  # fmt: skip


class ScheduleFreeSGD(ScheduleFreeOptimizer):
    """Schedule-Free SGD. x, y and the modes are those of `ScheduleFreeAdamW`, with `momentum` for β₁.

        z −= α · (g + λ·y)

    Examples:
        >>> weight = np.zeros(1)
        >>> optimizer = ScheduleFreeSGD(weight, lr=0.5)
        >>> optimizer.train()
        >>> optimizer.step(np.ones(1))
        >>> weight
        array([-0.5])
    """

    _rule = schedule_free_sgd

    def __init__(
        self,
        params: Weights,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        maximize: bool = False,
        cautious_decay: bool = False,
        look_ahead: float | None = None,
        look_ahead_decay: float | None = None,
    ) -> None:
        super().__init__(
            params, maximize, lr=lr, momentum=momentum, weight_decay=weight_decay, warmup_steps=warmup_steps, r=r,
            weight_lr_power=weight_lr_power, cautious_decay=cautious_decay, look_ahead=look_ahead,
            look_ahead_decay=look_ahead_decay,
        )  # fmt: skip
