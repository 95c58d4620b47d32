"""How an optimizer's groups turn into recipes for the engine. A class adapts its rule to torch's keys here."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from nesterov.kernels.formula import Formula, split
from nesterov.rules import Rule, look_ahead

from ._configuration import as_meant
from ._engine.engine import common_limit
from ._engine.recipe import EMA_DECAY, Group, Reading, Recipe
from ._groups import (
    EXTRAS,
    PLAIN_TYPES,
    RULE_EXTRAS,
    Functions,
    Traits,
    check_extras,
    check_numbers,
    recipe_for,
    switches_of,
)
from ._search import owner_of

_USUAL = Traits()


class RuleOptimizer(Optimizer):
    _rule: ClassVar[Rule]
    _default_variant: ClassVar[str | None] = "torch"
    _fixed_options: ClassVar[Group] = {}
    _required_keys: ClassVar[tuple[str, ...]] = ("lr",)
    _follows_torch: ClassVar[bool] = True  # torch decides which numbers are valid, and that `step` is a float32
    _own_switches: ClassVar[tuple[str, ...]] = ("fused",)  # they stay as they are if a checkpoint lacks them
    _chooses_groups: ClassVar[bool] = False  # the class made them, so a checkpoint's may take their place

    _is_constructed = False
    _variant_was_chosen = False
    _functions: Functions
    _recipes: dict[Any, Recipe]

    def _rule_for(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        """A group's rule and its keywords. As in torch, a key that the class does not have is ignored."""
        known = self.defaults
        return self._rule, {k: group[k] for k in self._rule.keywords if k in group and (k in known or k in RULE_EXTRAS)}

    def _traits(self, group: Group) -> Traits:
        return _USUAL

    def _check_group(self, group: Group) -> None:
        """Raise for what the rule's own checks cannot see."""

    def _stock_state(self, group: Group, held: dict[str, Any]) -> dict[str, Any]:
        """A parameter's float state for torch's class of the same name."""
        return held

    def _from_stock(self, group: Group, held: dict[str, Any]) -> dict[str, Any]:
        """torch's state for a parameter, for a group that keeps a variant or a schedule of its own."""
        return held

    def _variant_of_stock(self, saved: Group, current: Group) -> str | None:
        """The variant that made the state of a group that names none."""
        return "torch"

    def _keywords(self, group: Group) -> tuple[Rule, dict[str, Any]]:
        rule, keywords = self._rule_for(group)
        if self._default_variant and not keywords.get("variant"):
            keywords["variant"] = self._default_variant
        if group.get("look_ahead") is not None:
            rule = look_ahead.with_look_ahead(rule)
            keywords |= {name: group[name] for name in look_ahead.KEYWORDS if name in group}
        for name in rule.functions & keywords.keys():
            keywords[name] = self._functions.resolved(keywords[name])
        return rule, keywords

    def _check(self, group: Group) -> None:
        self._functions.make_plain(group, self.defaults | EXTRAS)
        check_extras(group)
        self._check_group(group)
        rule, keywords = self._keywords(group)
        if unknown := [key for key in RULE_EXTRAS if group.get(key) and key not in rule.keywords]:
            raise ValueError(f"{type(self).__name__} does not support {unknown[0]}")
        rule.check(keywords, lenient=self._follows_torch)
        for name in keywords.keys() & look_ahead.KEYWORDS:  # torch has no say in these
            rule.keywords[name].check(keywords[name])

    def _check_all(self, groups: list[Group]) -> None:
        for group in groups:
            self._check(group)
            self._read(group)
        common_limit([group.get("max_grad_norm") for group in groups] or [None])

    def _read(self, group: Group) -> Reading:
        if not PLAIN_TYPES.issuperset(map(type, group.values())):
            self._functions.make_plain(group, self.defaults | EXTRAS)
        try:
            formula, numbers, functions = split(*self._keywords(group))
            if (ema_decay := group.get("ema_decay")) is not None:
                numbers.append(ema_decay)
            are_floats = {*map(type, numbers)} <= {float, int}
            numbers, tensors = (numbers, {}) if are_floats else _parted(formula, numbers, group)
            traits = self._traits(group)
            key = formula, traits, switches_of(group), *map(_identity, functions.values()), *tensors
            recipe = self._recipes.get(key)
        except (TypeError, ValueError):
            self._check(group)  # it names the cause
            raise
        if recipe is None:
            self._check(group)
            recipe = self._recipes[key] = recipe_for(group, formula, functions, traits, self._follows_torch, tensors)
        check_numbers(group)
        can_change = not are_floats or any(type(group.get(key)) is list for key in self.defaults)
        copy = None if can_change else {**group}
        return Reading(recipe, tuple(map(float, numbers)), tensors, group.get("max_grad_norm"), copy)

    def _recipes_of(self, groups: list[Group]) -> dict[Tensor, Recipe]:
        return {param: recipe for group in groups for recipe in [self._read(group).recipe] for param in group["params"]}

    def _check_correction(self) -> None:
        params = [param for group in self.param_groups if group.get("weight_correction") for param in group["params"]]
        dtypes = {param.dtype for param in params}
        if torch.float16 in dtypes or (dtypes and torch.bfloat16 not in dtypes):
            found = ", ".join(sorted(map(str, dtypes)))
            raise ValueError(f"weight_correction=True needs bfloat16 weights, not {found}. {_how_to_correct(params)}")

    def add_param_group(self, param_group: Group) -> None:
        for key in param_group.keys() & {*self.defaults, *EXTRAS} if isinstance(param_group, dict) else ():
            param_group[key] = as_meant(key, param_group[key], self._rule)
        if not (self._is_constructed and isinstance(param_group, dict)):  # the constructor checks its groups together
            return super().add_param_group(param_group)
        if self.param_groups and "max_grad_norm" in self.param_groups[0]:
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        super().add_param_group(param_group)
        try:
            self._check_all([*self.param_groups[:1], param_group])
            self._check_correction()
        except BaseException:
            self.param_groups.pop()
            raise


def _how_to_correct(params: list[Tensor]) -> str:
    owner = owner_of(params)
    if owner is None or all(param.dtype != torch.bfloat16 for param in owner.parameters()):
        return "Call model.bfloat16() first; optimizer.load_float32_weights() then restores the extra bits"
    return (
        "The model is bfloat16, but the weights that it trains are not, as with PEFT's adapters. In float32 they need "
        "no correction, so leave it out. For bfloat16 adapters, pass autocast_adapter_dtype=False to get_peft_model"
    )


def _identity(function: Any) -> Any:
    return function if function.__hash__ else id(function)


def _parted(formula: Formula, numbers: list[Any], group: Group) -> tuple[list[Any], dict[str, Tensor]]:
    """The settings that can be read as numbers, and those that would then wait for a device or lose a derivative."""
    readable, tensors = [], {}
    for operand, x in zip([*formula.settings(), EMA_DECAY], numbers, strict=False):
        if isinstance(x, Tensor) and (not x.is_cpu or (group.get("differentiable") and x.requires_grad)):
            tensors[operand.name] = x.reshape(())
        else:
            readable.append(x.item() if isinstance(x, Tensor) else x)
    return readable, tensors
