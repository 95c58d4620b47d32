"""A Keras optimizer from any rule."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import keras

from nesterov._classes import made_class, require_rule, signature_of
from nesterov.rules import Rule

from ._configured import common_arguments
from ._optimizer import RuleOptimizer
from ._settings import DECAY, STATE_DTYPE, added_arguments


class OptimizerFromRule(RuleOptimizer):
    def __reduce__(self) -> Any:
        """Keras finds a class by its registered name, so a pickle makes the class before it asks Keras."""
        return _unpickled, (type(self), *super().__reduce__()[:2])


def _unpickled(_: type, load: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return load(*arguments)


def _start(self: OptimizerFromRule, learning_rate: Any = 1.0, **given: Any) -> None:
    own = {name: given.pop(name) for name in dict.fromkeys([*self._rule.keywords, DECAY]) if name != "lr"}
    rate = float(learning_rate) if isinstance(learning_rate, int) else learning_rate
    RuleOptimizer.__init__(self, rate, own, **given)


def _signature(rule: Rule) -> inspect.Signature:
    for name, keyword in rule.keywords.items():
        if name in ("lr", DECAY):
            if keyword.kind not in ("number", "any"):
                raise TypeError(f"Keras takes {name} for a number, but in {rule.__name__} it is not one; rename it")
        elif hasattr(RuleOptimizer, name) or name in ("built", STATE_DTYPE) or name.startswith("_"):
            raise TypeError(f"{rule.__name__} has the keyword {name!r}, which this front end has itself; rename it")
    common = {
        name: default for name, default in common_arguments().items() if name != DECAY or DECAY not in rule.keywords
    }
    common |= {name: default for name, default in added_arguments(rule).items() if name not in rule.keywords}
    first, *others = signature_of(rule, ["self"], common).parameters.values()
    rate = [each.replace(name="learning_rate", kind=first.kind) for each in others if each.name == "lr"]
    return inspect.Signature([first, *rate, *(each for each in others if each.name != "lr")])


@cache
def from_rule(rule: Rule) -> type[Any]:
    """An optimizer class with the rule's keywords, and those that all optimizers here have. `lr` is `learning_rate`.

    Examples:
        >>> from nesterov.rules import rule
        >>> @rule()
        ... def sign_descent(xp, weight, grad, state, t, *, lr=0.1):
        ...     return lr * xp.sign(grad)
        >>> weight = keras.Variable([0.0])
        >>> from_rule(sign_descent)(0.5).apply([3 * keras.ops.ones(1)], [weight])
        >>> weight.numpy().item()
        -0.5
    """
    require_rule(rule)
    made = made_class(from_rule, rule, OptimizerFromRule, _signature(rule), _start)
    name = rule.__qualname__.removesuffix(rule.__name__) + made.__name__
    return keras.saving.register_keras_serializable(rule.__module__, name)(made)  # type: ignore[no-any-return]
