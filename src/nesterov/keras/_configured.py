"""The settings of an optimizer as its attributes. An assignment takes effect, or raises."""

from collections.abc import Mapping
from functools import cache
from inspect import signature
from numbers import Real
from typing import Any, ClassVar

import keras

from nesterov._renames import Renames
from nesterov.rules import Rule

from ._compiled import CompiledSteps
from ._settings import DECAY, STATE_DTYPE, Settings, added_arguments, restored, saved
from ._state import State


@cache
def common_arguments() -> dict[str, Any]:
    """The arguments that every Keras optimizer has after `learning_rate`, and their defaults."""
    signatures = [signature(vars(base).get("__init__", lambda: None)) for base in keras.optimizers.Optimizer.__mro__]
    parameters = next(each.parameters for each in signatures if "learning_rate" in each.parameters)
    return {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    }


class ConfiguredOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    _rule: ClassVar[Rule]
    _renames: ClassVar[Renames] = Renames()
    _fixed_keywords: ClassVar[Mapping[str, Any]] = {}
    _fixed_once_built: ClassVar[tuple[str, ...]] = ()
    _follows_keras: ClassVar[bool] = False  # Keras decides which numbers are valid

    _is_constructed = False
    _state: State | None = None
    _settings: Settings

    def __init__(self, learning_rate: Any, arguments: Mapping[str, Any], **common: Any) -> None:
        """`arguments` are the settings that reach the rule, `weight_decay` among them."""
        added = {name: common.pop(name, default) for name, default in added_arguments(self._rule).items()}
        super().__init__(learning_rate=learning_rate, **common)
        self._compiled = CompiledSteps()
        self._check_rate(learning_rate)
        self._settings = self._checked({**added, **arguments})
        for name, value in self._settings.arguments.items():
            setattr(self, name, value)
        self._is_constructed = True

    def _keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._fixed_keywords, **self._renames.keywords(arguments)}

    def _checked(self, arguments: Mapping[str, Any]) -> Settings:
        # A list could be changed in place, where nothing would notice.
        arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}
        rule, keywords = self._rule, self._keywords(arguments)
        others = {DECAY, *added_arguments(rule).keys() - rule.keywords.keys()}
        own = {name: value for name, value in keywords.items() if name not in others}
        if "lr" in rule.keywords:
            own["lr"] = 1.0 if self._follows_keras else keras.ops.ones(())  # an array's range is not checked
        if DECAY in rule.keywords:
            own[DECAY] = 0.0 if keywords[DECAY] is None and not rule.keywords[DECAY].optional else keywords[DECAY]
        self._renames.check(rule, own, lenient=self._follows_keras)
        settings = Settings(rule, arguments, keywords)
        if settings.decays:
            settings.rule.keywords[DECAY].check(keywords[DECAY], lenient=True)
        return settings

    def _check_rate(self, rate: Any) -> None:
        if "lr" in self._rule.keywords and isinstance(rate, Real) and not self._follows_keras:
            self._rule.keywords["lr"].check(rate, shown_as=lambda _: "learning_rate")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_constructed and not name.startswith("_"):
            if name in self._settings.arguments:
                self._settings = self._changed(name, value)
                value = self._settings.arguments[name]
            else:
                self._check_assignment(name, value)
        super().__setattr__(name, value)

    def _changed(self, name: str, value: Any) -> Settings:
        current = self._settings
        if _is_same(value, current.arguments[name]):
            return current
        new = self._checked({**current.arguments, name: value})
        if self._state is not None:
            if name in (*self._fixed_once_built, STATE_DTYPE):
                raise ValueError(f"{name} says what the variables mean, so it cannot change once they are built")
            if lacking := self._state.lacking(new, current):
                raise _too_late(name, value, f"a variable for {lacking[0]}")
        self._compiled.discard(name)
        return new

    def _check_assignment(self, name: str, value: Any) -> None:
        if name == "learning_rate":
            if "lr" not in self._rule.keywords:
                raise AttributeError(
                    f"{self._rule.__name__} has no keyword lr, so a learning rate would have no effect"
                )
            self._check_rate(value)
            if callable(value):  # a number goes into a variable, which a compiled step reads
                self._compiled.discard(name)
        elif name in self._rule.keywords:
            settings = ", ".join(["learning_rate", *self._settings.arguments])
            raise AttributeError(f"assigning {name} would have no effect; the settings are {settings}")
        elif name in common_arguments() and name != "name" and not _is_same(value, getattr(self, name, None)):
            if self._state is not None and name == "use_ema" and value and not self._state.has_averages:
                raise _too_late(name, value, "variables for the averages")
            if self._state is not None and name == "gradient_accumulation_steps":
                raise ValueError(f"{name} divides the count of steps, so it cannot change once the optimizer is built")
            self._compiled.discard(name)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **{name: saved(value) for name, value in self._settings.arguments.items()}}
        if "lr" not in self._rule.keywords:
            del config["learning_rate"]
        for name, default in added_arguments(self._rule).items():
            if config[name] is default:  # a config that does not use them loads wherever they are unknown
                del config[name]
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return super().from_config({name: restored(x, custom_objects) for name, x in config.items()}, custom_objects)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, int | float | str) and new == old)


def _too_late(name: str, value: Any, needed: str) -> ValueError:
    return ValueError(f"{name}={value!r} needs {needed}, which the optimizer was built without; make a new optimizer")
