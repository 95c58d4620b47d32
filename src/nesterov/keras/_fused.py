"""On Keras's torch back end, hands the variables to the kernels of `nesterov.torch`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from keras import ops
from torch import Tensor

from nesterov._torch_compat import FOREACH
from nesterov.kernels.buffers import Buffers
from nesterov.kernels.formula import split
from nesterov.kernels.step import Step
from nesterov.rules import Scalar
from nesterov.torch._engine.engine import Engine
from nesterov.torch._engine.member import counter_device
from nesterov.torch._engine.recipe import Group, Reading, Recipe

from ._back_end import value_of
from ._private import may_be_stateless
from ._settings import DECAY, Settings
from ._state import State, Variable, is_overwritten


class FusedStep:
    """Presents an optimizer's variables as parameter groups and state. They remain the only record."""

    def __init__(self, state: State) -> None:
        self._state, self._engine = state, Engine()
        self._recipes: dict[Any, Recipe] = {}
        self._arrangement: _Arrangement | None = None

    def took(
        self, settings: Settings, grads: Sequence[Any], variables: Sequence[Variable], rate: Any, iterations: Any
    ) -> bool:
        """Take the step and advance all state, or say that it needs ordinary operations."""
        if may_be_stateless():
            return False
        identities, arranged = {*map(id, variables)}, self._arrangement
        if len(identities) < len(variables):  # Keras steps a variable as often as it is listed
            return False
        if arranged is None or arranged.needs != settings.needs.state or not arranged.positions.keys() >= identities:
            recipe = self._recipe(settings, False, frozenset())
            arranged = self._arrangement = _Arrangement(self._state, settings, recipe)

        placed: list[Any] = [None] * len(arranged.positions)
        for position, grad in zip(map(arranged.positions.__getitem__, map(id, variables)), grads, strict=True):
            placed[position] = grad if isinstance(grad, Tensor) else ops.convert_to_tensor(grad)
        rate = _scalar(rate)
        for group in arranged.groups:
            group["lr"], group["settings"] = rate, settings
        arranged.load(_scalar(iterations))
        self._engine.step(arranged.groups, arranged.held, self._read, grads=placed)
        if not arranged.store(variables[0].value):
            self._arrangement = None
        return True

    def _read(self, group: Group) -> Reading:
        settings: Settings = group["settings"]
        keywords = settings.keywords(group["lr"], decays=True)
        if settings.decays and not group["decays"]:
            keywords[DECAY] = 0.0  # with the same formula, all groups share one call
        _, given, _ = split(settings.rule, keywords)
        values = {operand.name: _scalar(x) for operand, x in zip(settings.formula.settings(), given, strict=True)}
        tensors = {name: value.reshape(()) for name, value in values.items() if isinstance(value, Tensor)}
        numbers = tuple(float(value) for name, value in values.items() if name not in tensors)
        can_change = not all(isinstance(x, int | float) for x in given)
        recipe = self._recipe(settings, group["narrow"], frozenset(tensors))
        return Reading(recipe, numbers, tensors, None, None if can_change else {**group})

    def _recipe(self, settings: Settings, narrow: bool, tensors: frozenset[str]) -> Recipe:
        formula, functions = settings.formula, settings.functions
        key = formula, narrow, tensors, *map(id, functions.values())
        if key not in self._recipes:
            buffers = Buffers(
                formula, settings.state_dtype or ("float32" if narrow and Buffers(formula).moments else None)
            )
            self._recipes[key] = Recipe(Step(formula), None, formula, buffers, functions, tensors)
        return self._recipes[key]


class _Arrangement:
    """A kernel keeps float64 counters for each tensor. As parts of one row, those that are shared are set at once."""

    def __init__(self, state: State, settings: Settings, recipe: Recipe) -> None:
        self.needs, self._shared = settings.needs.state, {name: state.shared[name] for name in settings.shared}
        counters = ["step", *(name for name, declared in self.needs.items() if isinstance(declared, Scalar))]
        kinds = defaultdict(list)
        for index, weight in enumerate(state.weights):
            if not is_overwritten(weight):
                kinds[state.decays[index], weight.dtype, weight.value.device].append(index)

        self.groups: list[Group] = []
        self.held: dict[Tensor, dict[str, Tensor]] = {}
        self._slots: dict[Tensor, dict[str, Variable]] = {}
        self._rows: list[dict[str, Tensor]] = []
        for (decays, dtype, _), indices in kinds.items():
            params = [state.weights[index].value for index in indices]
            self.groups.append({"params": params, "decays": decays, "narrow": dtype.endswith("16")})
            device = counter_device(params[0], recipe, is_gated=False)
            with torch.inference_mode(False):
                rows = {name: torch.zeros(len(params), dtype=torch.float64, device=device) for name in counters}
                self._rows.append(rows)
                for place, (index, param) in enumerate(zip(indices, params, strict=True)):
                    slots = self._slots[param] = state.slots_of(index, settings)
                    values = {name: slot.value for name, slot in slots.items()}
                    self.held[param] = values | {name: row[place] for name, row in rows.items()}
        order = chain.from_iterable(kinds.values())
        self.positions = {id(state.weights[index]): position for position, index in enumerate(order)}
        self._tensors = [*chain.from_iterable(map(dict.values, self.held.values()))]
        scalars = [(param, name) for param, slots in self._slots.items() for name in slots if name in counters]
        self._scalars = [self._slots[param][name].value.detach() for param, name in scalars]
        self._scalar_copies = [self.held[param][name] for param, name in scalars]

    def load(self, iterations: Any) -> None:
        for name, value in [("step", iterations), *((name, _scalar(each)) for name, each in self._shared.items())]:
            for rows in self._rows:
                rows[name].fill_(value)
        if self._scalars:
            FOREACH["copy_"](self._scalar_copies, self._scalars)

    def store(self, stepped: Tensor) -> bool:
        """Bring Keras's variables up to date, and say whether this arrangement can serve again."""
        for name, variable in self._shared.items():
            variable.assign(_scalar(self.held[stepped][name]))
        if all(map(is_, chain.from_iterable(map(dict.values, self.held.values())), self._tensors)):
            if self._scalars:
                FOREACH["copy_"](self._scalars, self._scalar_copies)
            return True
        # The engine steps a copy of any state that is on another device or of another dtype than it needs.
        for param, slots in self._slots.items():
            for name, slot in slots.items():
                slot.assign(self.held[param][name])
        return False


def _scalar(number: Any) -> Any:
    """A Python number, unless fetching one would wait for a GPU whose kernel can read it in place."""
    number = value_of(number)
    return number.item() if hasattr(number, "item") and not getattr(number, "is_cuda", False) else number
