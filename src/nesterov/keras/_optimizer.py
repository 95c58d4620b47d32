"""The one adapter from a rule to Keras, which clips, scales, accumulates and averages. The rule takes the step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from nesterov import _fallbacks
from nesterov.kernels import hosted_storage
from nesterov.kernels.formula import Formula, split
from nesterov.kernels.hosted import HostedStep, is_linear, reads_weight
from nesterov.kernels.tracing import called
from nesterov.rules import Array

from . import _private, _tensorflow
from ._back_end import LIBRARY, NAME, is_traced, may_have_shape, tensor, uncompiled, value_of, working_dtype
from ._configured import ConfiguredOptimizer
from ._settings import DECAY
from ._state import SlotNames, State, Variable, exclusion

if NAME == "torch":
    from ._fused import FusedStep


class _Call:
    """What is known during one call of `apply`. Under `tf.distribute`, each replica has one under way."""

    def __init__(self) -> None:
        self.was_offered_whole = False
        self.steps: dict[Any, tuple[Any, Formula, HostedStep]] = {}
        self.advance: Callable[[], None] | None = None


class RuleOptimizer(ConfiguredOptimizer, _private.TakesWholeSteps):
    """`apply` and `update_step` make the whole step between them. `_update_all` only makes it quicker."""

    _slot_names: ClassVar[SlotNames] = ()

    _calls: tuple[_Call, ...] = ()
    _excluded: Callable[[Variable], bool] | None = None
    _fused: Any = None
    _chosen_dtype: str | None = None

    @property
    def weight_decay(self) -> Any:
        """Decay is part of the rule's step, so while Keras takes that step it finds none to apply."""
        return self._settings.arguments[DECAY] if self._is_constructed and not self._calls else None

    @weight_decay.setter
    def weight_decay(self, _: Any) -> None:
        """`__setattr__` has put it among the settings."""

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self._excluded = exclusion(var_list or (), var_names or ())

    def build(self, variables: list[Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        decays = [not (self._excluded and self._excluded(variable)) for variable in variables]
        state = self._state = State(self, variables, self._settings, self._slot_names, decays)
        # tf.train.Checkpoint finds variables through attributes, and stores them under those names.
        self._slots = {name: [*slots] for name, slots in state.slots.items()}
        for name, variable in state.shared.items():
            setattr(self, f"_shared_{name}" if hasattr(self, f"_{name}") else f"_{name}", variable)
        if NAME == "torch" and type(self).update_step is RuleOptimizer.update_step:
            self._fused = FusedStep(state)

    def add_variable(self, shape: Any, initializer: Any = "zeros", dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """In 16 bits a second moment underflows or never decays. Keras makes its own variables before `built`."""
        dtype = self._chosen_dtype or (working_dtype(dtype) if self.built else dtype)
        return super().add_variable(shape, initializer, dtype, *args, **kwargs)

    @contextmanager
    def _making_variables_in(self, dtype: str | None) -> Iterator[None]:
        """`add_variable_from_reference` takes no dtype."""
        self._chosen_dtype = dtype
        try:
            yield
        finally:
            self._chosen_dtype = None

    @uncompiled
    def apply(self, grads: Sequence[Array], trainable_variables: Any = None) -> None:
        variables = None if trainable_variables is None else [*trainable_variables]
        if not len(grads) or (variables is None and self._state is None):
            return super().apply(grads, variables)  # type: ignore[no-any-return]
        _check_shapes(grads, self._built().weights if variables is None else variables)
        if not self.built:
            self.build(variables or [])
        self._check_functions()

        call = _Call()
        if NAME != "torch":  # what is computed inside a conditional of a graph cannot leave it
            call.advance = self._advancer(self.learning_rate)
        self.__dict__["_calls"] = (*self._calls, call)  # past Keras's tracking of attributes, which is slow
        try:
            super().apply(grads, variables)
        finally:
            self.__dict__["_calls"] = tuple(other for other in self._calls if other is not call)
        if call.advance:
            call.advance()

    def _built(self) -> State:
        if self._state is None:
            raise ValueError("the optimizer has not been built; call build(variables) first")
        return self._state

    def _check_functions(self) -> None:
        """Check the values of the functions of the step where they are known, and note where the step is compiled."""
        settings = self._settings
        if is_traced(value_of(self.iterations)):
            self._compiled.add_current()
        elif settings.needs.calls and not is_traced(count := value_of(self.iterations) + 1):
            called(settings.formula, settings.functions, [int(count)])

    def _advancer(self, learning_rate: Array) -> Callable[[], None]:
        """A function that stores the shared scalars' next values, once every variable has had the present ones."""
        shared = self._built().shared
        if not self._settings.shared:
            return lambda: None
        _, step = self._step(learning_rate, decays=True)
        new, t = {name: _own(value) for name, value in step.new_shared().items()}, value_of(self.iterations) + 1

        def advance() -> None:
            for name, value in new.items():
                value = tensor(value, shared[name].dtype)
                if self.gradient_accumulation_steps:
                    value = LIBRARY.operations["where"](self.iterations == t, value, value_of(shared[name]))
                shared[name].assign(value)

        return advance

    def _step(self, learning_rate: Array, decays: bool) -> tuple[Formula, HostedStep]:
        settings, state = self._settings, self._built()
        formula, numbers, functions = split(settings.rule, settings.keywords(learning_rate, decays))
        t = value_of(self.iterations) + 1 if settings.needs.reads_step else None
        shared = {name: value_of(state.shared[name]) for name in settings.shared}

        def step_at(offset: int) -> Array:
            return LIBRARY.cast(t + offset, state.dtype)  # type: ignore[operator]

        return formula, HostedStep(LIBRARY, formula, [*map(value_of, numbers)], functions, t, step_at, shared)

    def _update_all(
        self, grads: Sequence[Array], variables: Sequence[Variable], learning_rate: Array, one_by_one: Any
    ) -> None:
        for call in self._calls:
            call.was_offered_whole = True
        if NAME == "tensorflow" and not self._settings.needs.applies:
            one_by_one = _tensorflow.compiled(one_by_one, self.variables)  # XLA may not take a function of the user's
        is_fused = self._fused and self._calls
        if not (is_fused and self._fused.took(self._settings, grads, variables, learning_rate, self.iterations)):
            one_by_one(grads)

    def _step_under_way(self, learning_rate: Array, decays: bool) -> tuple[Formula, HostedStep]:
        """The variables of one call of `apply` share a step."""
        if not self._calls:
            if self._settings.decays or self._settings.shared:
                raise RuntimeError("with these settings update_step is only a part of the step; call apply")
            return self._step(learning_rate, decays)
        call = self._calls[-1]
        if not call.was_offered_whole and NAME in ("torch", "tensorflow"):
            _fallbacks.give_up(_private.WHOLE_STEP, "Keras no longer calls it")
        if call.advance is None:
            call.advance = self._advancer(self.learning_rate)
        key = id(learning_rate), decays and self._settings.decays, threading.get_ident() if NAME == "tensorflow" else 0
        if key not in call.steps:
            call.steps[key] = learning_rate, *self._step(learning_rate, decays)  # while the rate lives, so does its id
        return call.steps[key][1:]

    def update_step(self, gradient: Array, variable: Variable, learning_rate: Array) -> None:
        state, dtype = self._built(), working_dtype(variable.dtype)
        index = state.index_of(variable, self)
        formula, step = self._step_under_way(learning_rate, state.decays[index])
        slots, aimed = state.slots_of(index, self._settings), None
        if NAME == "tensorflow" and not slots and is_linear(formula):  # only the rows of a sparse gradient move
            gradient, aimed = _tensorflow.rows_of(gradient)
        grad = tensor(gradient, dtype)
        weight = tensor(variable, dtype) if reads_weight(formula) or NAME != "tensorflow" else grad

        change, new = step.of_tensor(dtype, weight, grad, {name: tensor(slot, dtype) for name, slot in slots.items()})
        if narrow := {name: slots[name].dtype for name in new if slots[name].dtype == "bfloat16"}:
            moments, t = {name: tensor(new[name], "float32") for name in narrow}, tensor(self.iterations, "int32") + 1
            new |= hosted_storage.write(LIBRARY, moments, narrow, t, index)
        if NAME == "tensorflow":
            self.assign_sub(variable, aimed(change) if aimed else change)
            writes = [(slots[name], value) for name, value in new.items()]
        else:
            writes = [(variable, weight - change), *((slots[name], _own(value)) for name, value in new.items())]
        for target, value in writes:
            self.assign(target, value)


def _own(value: Array) -> Array:
    """On torch, a result may be the very tensor that another assignment changes in place."""
    return value.clone() if NAME == "torch" else value


def _check_shapes(grads: Sequence[Array], variables: Sequence[Variable]) -> None:
    """Keras would broadcast a gradient, or fail when some variables had already moved."""
    if len(grads) != len(variables):
        raise ValueError(f"there are {len(variables)} variables, but {len(grads)} gradients")
    for grad, variable in zip(grads, variables, strict=True):
        is_plainly_right = NAME == "torch" and getattr(grad, "shape", None) == variable.shape  # it runs at every step
        if not (is_plainly_right or grad is None or may_have_shape(grad, variable.shape)):
            raise ValueError(f"{variable.name} has shape {variable.shape}, but its gradient has {np.shape(grad)}")
