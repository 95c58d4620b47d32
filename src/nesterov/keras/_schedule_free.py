"""Schedule-Free AdamW and SGD, and their two modes."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import keras

from nesterov._renames import Renames
from nesterov.kernels.whole import holding_signals
from nesterov.rules import Array
from nesterov.rules.schedule_free import check_precision, schedule_free_adamw, schedule_free_sgd, way_to

from ._back_end import LIBRARY, is_traced, only_if, tensor, uncompiled, value_of
from ._optimizer import RuleOptimizer
from ._state import Variable, is_overwritten

# A compiled step cannot raise, so in eval mode it changes nothing and leaves _REFUSED for the next switch to report.
_REFUSED, _EVAL, _TRAIN = -1.0, 0.0, 1.0
_CALLBACK = "callbacks=[nesterov.keras.ScheduleFreeModes()]"
_NOT_IN_TRAIN_MODE = f"the optimizer is not in train mode; give fit {_CALLBACK}, or in your own loop call train()"


class ScheduleFreeOptimizer(RuleOptimizer):
    _momentum_name: ClassVar[str]

    _seems_to_train = False  # the mode as Python last saw it, since a step that is being compiled cannot read it

    def __init__(self, learning_rate: Any, arguments: Mapping[str, Any], **common: Any) -> None:
        super().__init__(learning_rate, arguments, **common)
        self._mode = self.add_variable((), "zeros", "float32", "only_first_replica", name="mode")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "use_ema" and value:
            raise ValueError("Schedule-Free's weights are an average already; leave use_ema out")
        super().__setattr__(name, value)

    def build(self, variables: list[Variable]) -> None:
        for variable in variables:
            if not is_overwritten(variable):
                check_precision(variable.name, keras.backend.standardize_dtype(variable.dtype))
        super().build(variables)

    def train(self) -> None:
        """Put the point at which gradients are taken into the variables. Call it before the first step too."""
        self._switch(trains=True)

    def eval(self) -> None:
        """Put the average into the variables, to evaluate or to ship it."""
        self._switch(trains=False)

    def _is_in(self, mode: float) -> Array:
        return value_of(self._mode) == mode

    def _switch(self, trains: bool) -> None:
        if self._is_in(_REFUSED):
            self._mode.assign(_EVAL)
            raise RuntimeError(f"compiled steps were skipped, because {_NOT_IN_TRAIN_MODE}")
        if trains != bool(self._is_in(_TRAIN)):
            holding_signals(partial(self._move, trains))
        self._seems_to_train = trains

    def _move(self, trains: bool) -> None:
        if self._state is not None and int(value_of(self.iterations)):
            momentum = float(value_of(getattr(self, self._momentum_name)))
            for variable, z in zip(self._state.weights, self._state.slots["z"], strict=True):
                if z is not None:
                    weight = tensor(variable, z.dtype)
                    variable.assign(weight - way_to(trains, LIBRARY.operations["finite"](weight), z.value, momentum))
        self._mode.assign(_TRAIN if trains else _EVAL)

    @uncompiled
    def apply(self, grads: Sequence[Array], trainable_variables: Any = None) -> None:
        variables = None if trainable_variables is None else [*trainable_variables]
        trains, step = self._is_in(_TRAIN), partial(super().apply, grads, variables)
        if not is_traced(trains):
            if not trains:
                raise RuntimeError(f"a step was asked for, but {_NOT_IN_TRAIN_MODE}")
            step()
            return
        if not self._seems_to_train:
            warnings.warn(f"steps will be skipped while {_NOT_IN_TRAIN_MODE}", stacklevel=2)
        if variables and not self.built:
            self.build(variables)
        only_if(trains, step, [*self._built().weights, *self.variables])
        self._mode.assign(keras.ops.where(trains, _TRAIN, _REFUSED))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """`fit` ends with this, so it leaves the average in the model."""
        was_training = bool(self._is_in(_TRAIN))
        self.eval()
        if was_training:
            warnings.warn(
                "fit ended in train mode. The model now holds Schedule-Free's average, but validation and checkpoints "
                f"see that only with {_CALLBACK}",
                stacklevel=2,
            )

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._seems_to_train = bool(self._is_in(_TRAIN))


@keras.saving.register_keras_serializable("nesterov")
class ScheduleFreeAdamW(ScheduleFreeOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024). With `fit`, it needs the callback `ScheduleFreeModes`.

        n = β₂·n + (1 − β₂)·g²        z −= α · (g / (√(n / (1 − β₂^t)) + ε) + λ·y)
        x += c·(z − x)                y = (1 − β₁)·z + β₁·x

    c is this step's share of the sum of t^`r` · (the largest α so far)^`weight_lr_power`. The variables hold y after
    `train()`, and x after `eval()`, which is how they start.

    Examples:
        >>> weight, optimizer = keras.Variable([0.0]), ScheduleFreeAdamW(1.0)
        >>> optimizer.train()
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.ones(1)], [weight])
        >>> optimizer.eval()
        >>> round(weight.numpy().item(), 3)
        -1.5
    """

    _rule = schedule_free_adamw
    _renames = Renames(beta_1="betas[0]", beta_2="betas[1]", epsilon="eps")
    _momentum_name = "beta_1"

    def __init__(
        self,
        learning_rate: Any = 0.0025,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        warmup_steps: int = 0,
        weight_decay: float | None = None,
        *,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **kwargs: Any,
    ) -> None:
        own = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "weight_decay": weight_decay}
        pace = {"warmup_steps": warmup_steps, "r": r, "weight_lr_power": weight_lr_power}
        super().__init__(learning_rate, own | pace, **kwargs)


@keras.saving.register_keras_serializable("nesterov")
class ScheduleFreeSGD(ScheduleFreeOptimizer):
    """Schedule-Free SGD. x, y and the modes are those of `ScheduleFreeAdamW`, with `momentum` for β₁.

        z −= α · (g + λ·y)

    Examples:
        >>> weight, optimizer = keras.Variable([0.0]), ScheduleFreeSGD(0.5)
        >>> optimizer.train()
        >>> optimizer.apply([keras.ops.ones(1)], [weight])
        >>> weight.numpy().item()
        -0.5
    """

    _rule = schedule_free_sgd
    _momentum_name = "momentum"

    def __init__(
        self,
        learning_rate: Any = 1.0,
        momentum: float = 0.9,
        warmup_steps: int = 0,
        weight_decay: float | None = None,
        *,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **kwargs: Any,
    ) -> None:
        own = {"momentum": momentum, "weight_decay": weight_decay}
        pace = {"warmup_steps": warmup_steps, "r": r, "weight_lr_power": weight_lr_power}
        super().__init__(learning_rate, own | pace, **kwargs)
