"""Moves weights by what a rule makes of their state, with no gradient."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from nesterov.kernels.formula import split
from nesterov.kernels.step import Shift
from nesterov.rules import Rule

from ._base import RuleOptimizer
from ._engine.engine import Engine
from ._engine.recipe import Group, Idle, Reading, Recipe


class Shifter:
    """`applies` says whether a parameter with some state moves. `Shift` describes `is_lasting`."""

    def __init__(self, rule: Rule, applies: Callable[[Tensor, Mapping[str, Any]], bool], is_lasting: bool) -> None:
        self._rule, self._applies, self._is_lasting = rule, applies, is_lasting
        self._engine, self._recipes = Engine(), dict[Any, Recipe]()

    def shift(
        self, optimizer: RuleOptimizer, groups: list[Group], keywords: Callable[[Group], Mapping[str, Any]], **how: Any
    ) -> None:
        no_grads = [None] * sum(len(group["params"]) for group in groups)
        self._engine.step(groups, optimizer.state, partial(self._read, optimizer, keywords), grads=no_grads, **how)

    def _read(self, optimizer: RuleOptimizer, keywords: Callable[[Group], Mapping[str, Any]], group: Group) -> Reading:
        formula, numbers, functions = split(self._rule, keywords(group))
        recipe = optimizer._read(group).recipe
        if (key := (recipe, formula)) not in self._recipes:
            idle = Idle(Shift(formula, self._is_lasting), self._applies)
            self._recipes[key] = replace(
                recipe, idle=idle, formula=formula, functions=functions, tensor_settings=frozenset()
            )
        unread_ema_decay = [0.0] * recipe.buffers.averaged
        return Reading(self._recipes[key], (*map(float, numbers), *unread_ema_decay), {})
