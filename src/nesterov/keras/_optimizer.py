"""The base of every optimizer here. Keras clips, scales, accumulates and averages; a rule takes the step."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias

import keras
from keras import ops

from nesterov._limits import require_schedule
from nesterov.rules import Array, Clock, Hyper, Rule, stages
from nesterov.schedules import Schedule, checked_momentum

from . import _tensorflow

_BACK_END = keras.backend.backend()
if _BACK_END == "torch":
    from . import _torch

MomentumSchedule: TypeAlias = Callable[[Array], Array] | None
Variable: TypeAlias = Any


class RuleOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    _settings: ClassVar[tuple[str, ...]]
    """The arguments that a class adds to those of every Keras optimizer."""

    _slot_names: ClassVar[Sequence[dict[str, str]]]
    """Keras's name for each moment. A checkpoint lists the slots group by group, and interleaved within one."""

    def __init__(self, variant: str, momentum_schedule: MomentumSchedule, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_schedule(momentum_schedule)
        if momentum_schedule is not None:  # a compiled step cannot raise, so at least the first value is checked
            checked_momentum(momentum_schedule, 1)
        self.variant, self.momentum_schedule = variant, momentum_schedule
        self._fused: Any = None

    def _make_rule(self) -> Rule:
        """Check the settings, and return the rule that they ask for."""
        raise NotImplementedError

    def _hyper(self, lr: Array) -> Hyper:
        raise NotImplementedError

    def _common(self) -> dict[str, Any]:
        return {"variant": self.variant, "scheduled": self.momentum_schedule is not None}

    def build(self, variables: list[Variable]) -> None:
        if self.built:
            return
        self._rule = self._make_rule()
        super().build(variables)
        needed = {moment.name for moment in self._rule.moments}
        slots: dict[str, list[Variable]] = {}
        for group in self._slot_names:
            if names := [name for name in group if name in needed]:
                created = self.add_optimizer_variables(variables, [group[name] for name in names])
                slots.update(zip(names, created, strict=True))
        self._slots = slots
        self._mu_product = None
        if self._rule.tracks_product:
            dtype = variables[0].dtype if variables else keras.config.floatx()
            self._mu_product = self.add_variable((), "ones", dtype, "only_first_replica", name="mu_product")
        if _BACK_END == "torch":
            self._fused = _torch.FusedStep(self, variables)

    def add_variable(self, shape: Any, initializer: Any = "zeros", dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """In 16 bits a second moment underflows or never decays. Keras makes its own variables before `built`."""
        return super().add_variable(shape, initializer, _working_dtype(dtype) if self.built else dtype, *args, **kwargs)

    def _moments(self, variable: Variable) -> dict[str, Variable]:
        index = self._get_variable_index(variable)
        return {name: slots[index] for name, slots in self._slots.items()}

    def _apply_weight_decay(self, variables: list[Variable]) -> None:
        """Decay is part of the step, which saves a pass over the weights."""

    def _backend_update_step(self, grads: list[Array], variables: list[Variable], learning_rate: Array) -> None:
        if self._fused is not None and self._fused.can_run():
            self._fused.run(grads, variables, learning_rate)
            return
        if (product := self._mu_product) is not None:
            mu = self._clock(self._hyper(learning_rate), product.dtype).mu
            product.assign(product.value * mu)

        def step(grads: Sequence[Array]) -> None:
            super(RuleOptimizer, self)._backend_update_step(grads, variables, learning_rate)

        (_tensorflow.compiled(step, self.variables) if _BACK_END == "tensorflow" else step)(grads)

    def _clock(self, hyper: Hyper, dtype: str) -> Clock:
        t = ops.cast(self.iterations + 1, dtype)
        schedule = self.momentum_schedule
        momenta = None if schedule is None else (ops.cast(schedule(t), dtype), ops.cast(schedule(t + 1), dtype))
        clock = self._rule.clock(hyper, t, 1.0, momenta)
        # The product is advanced once for all variables.
        return clock if self._mu_product is None else clock._replace(product=ops.cast(self._mu_product, dtype))

    def update_step(self, gradient: Array, variable: Variable, learning_rate: Array) -> None:
        dtype, moments = _working_dtype(variable.dtype), self._moments(variable)
        hyper = self._hyper(ops.cast(learning_rate, dtype))
        decays, aimed = self.weight_decay and self._use_weight_decay(variable), None
        if _BACK_END == "tensorflow":  # without moments or decay, only the rows of a sparse gradient move
            gradient, aimed = _tensorflow.unwrap(gradient, keep_sparse=not (moments or decays))
        g = ops.cast(ops.convert_to_tensor(gradient, sparse=False), dtype)
        state = {name: ops.convert_to_tensor(slot) for name, slot in moments.items()}

        change, new = self._rule.update(_namespace(dtype), g, state, hyper, self._clock(hyper, dtype))
        if decays:
            hyper = hyper._replace(weight_decay=self.weight_decay)
            change = stages.with_decoupled_decay(change, ops.cast(variable, dtype), hyper)
        self.assign_sub(variable, aimed(change) if aimed else change)
        for name, slot in moments.items():
            self.assign(slot, new[name])

    def get_config(self) -> dict[str, Any]:
        schedule = self.momentum_schedule
        saved = asdict(schedule) if isinstance(schedule, Schedule) else keras.saving.serialize_keras_object(schedule)
        settings = {name: getattr(self, name) for name in (*self._settings, "variant")}
        return {**super().get_config(), **settings, "momentum_schedule": saved}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        schedule = config.get("momentum_schedule")
        if isinstance(schedule, dict) and "arguments" in schedule:
            schedule = Schedule(**keras.saving.deserialize_keras_object(schedule))
        elif isinstance(schedule, dict):
            schedule = keras.saving.deserialize_keras_object(schedule, custom_objects)
        return super().from_config({**config, "momentum_schedule": schedule}, custom_objects)


def _working_dtype(dtype: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


def _namespace(dtype: str) -> Any:
    return SimpleNamespace(
        sqrt=ops.sqrt, maximum=ops.maximum, where=lambda condition, a, b: ops.cast(ops.where(condition, a, b), dtype)
    )
