"""The Keras variables that hold a rule's state, and the way from a weight to its own."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from nesterov.rules import Moment
from nesterov.rules.language import Declaration

from . import _private, _tensorflow
from ._back_end import LIBRARY, NAME, tensor, value_of, working_dtype
from ._settings import Settings

Variable: TypeAlias = Any

SlotNames: TypeAlias = Sequence[Mapping[str, str]]
"""Keras's name for each moment. A checkpoint lists the slots group by group, and interleaved within one."""


class State:
    """`slots` has a variable for each weight, or None where its gradient overwrites it. `shared` has one for all."""

    def __init__(
        self, optimizer: Any, weights: Sequence[Variable], settings: Settings, names: SlotNames, decays: Sequence[bool]
    ) -> None:
        self.weights, self.decays, self.has_averages = [*weights], decays, bool(optimizer.use_ema)
        self.dtype = working_dtype(weights[0].dtype if weights else keras.config.floatx())
        declarations = settings.needs.state
        own = [name for name in declarations if name not in settings.shared]
        unnamed = [{name: name} for name in own if not any(name in group for group in names)]

        self.slots: dict[str, list[Variable]] = {name: [] for name in own}
        for group in [*names, *unnamed]:
            for weight in weights:
                for name in filter(self.slots.__contains__, group):
                    self.slots[name].append(_slot(optimizer, weight, group[name], declarations[name], settings))
        self.shared = {name: _scalar(optimizer, name, declarations[name], self.dtype) for name in settings.shared}
        self._indices = {id(alias): index for index, weight in enumerate(weights) for alias in _aliases(weight)}

    def index_of(self, weight: Variable, optimizer: Any) -> int:
        index = self._indices.get(id(weight))
        return _private.index_of_stand_in(optimizer, weight) if index is None else index

    def slots_of(self, index: int, settings: Settings) -> dict[str, Variable]:
        return {name: slots[index] for name, slots in self.slots.items() if name in settings.needs.state}

    def lacking(self, new: Settings, current: Settings) -> list[str]:
        """The state that new settings need and cannot have. A shared scalar is of no use once it has missed a step."""
        usable = {*self.slots} - {*new.shared} | {*current.shared} & {*new.shared}
        return [name for name in new.needs.state if name not in usable]


def is_overwritten(weight: Variable) -> bool:
    return getattr(weight, "overwrite_with_gradient", False)


def exclusion(weights: Iterable[Variable], patterns: Iterable[str]) -> Callable[[Variable], bool]:
    """Whether a weight is one of these, or has a name that one of the patterns is found in."""
    listed = {id(alias): alias for weight in weights for alias in _aliases(weight)}
    searches = [re.compile(pattern).search for pattern in patterns]

    def is_excluded(weight: Variable) -> bool:
        return any(id(alias) in listed for alias in _aliases(weight)) or any(search(weight.name) for search in searches)

    return is_excluded


def _aliases(weight: Variable) -> Sequence[Any]:
    """On TensorFlow, `update_step` is given the variable inside Keras's, or one of its replicas."""
    return [weight, *_tensorflow.replicas_of(value_of(weight))] if NAME == "tensorflow" else [weight]


def _slot(optimizer: Any, weight: Variable, name: str, declared: Declaration, settings: Settings) -> Variable:
    if is_overwritten(weight):
        return None
    if isinstance(declared, Moment):
        with optimizer._making_variables_in(settings.state_dtype):
            return optimizer.add_variable_from_reference(weight, name, _initializer(declared.start, weight))
    owner = str(getattr(weight, "path", weight.name)).replace("/", "_").replace(":", "_")
    return _scalar(optimizer, f"{owner}_{name}", declared, weight.dtype)


def _scalar(optimizer: Any, name: str, declared: Declaration, dtype: Any) -> Variable:
    return optimizer.add_variable((), _initializer(declared.start, None), dtype, "only_first_replica", name=name)


def _initializer(start: Any, weight: Variable) -> str | Callable[..., Any]:
    if start == "weight":
        return lambda shape, dtype: LIBRARY.operations["finite"](tensor(weight, dtype))
    return (lambda shape, dtype: keras.ops.full(shape, start, dtype)) if start else "zeros"
