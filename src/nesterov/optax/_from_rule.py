"""An optimizer for optax from any rule."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import optax

from nesterov._classes import require_rule
from nesterov._renames import Renames
from nesterov.rules import Rule, look_ahead

from ._adapter import scale_by_rule
from ._keywords import check


def _signature(rule: Rule) -> inspect.Signature:
    """Both names of the rate default to None, as `inject_hyperparams` passes every argument that it finds here."""
    defaults = {name: None if name == "lr" else keyword.default for name, keyword in rule.keywords.items()}
    if "state_dtype" in defaults:
        raise TypeError(f"{rule.__name__} has the keyword 'state_dtype', which this front end has itself; rename it")
    defaults |= {**look_ahead.offered_for(rule), "state_dtype": None}
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()]
    if "lr" in defaults:
        if "learning_rate" in defaults:
            raise TypeError(f"{rule.__name__} has the keyword 'learning_rate', which is optax's name for lr; rename it")
        parameters.insert(0, inspect.Parameter("learning_rate", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None))
    return inspect.Signature(parameters)


@cache
def from_rule(rule: Rule) -> Callable[..., optax.GradientTransformationExtraArgs]:
    """A function like `optax.adam`, whose keywords are the rule's, `look_ahead`, `look_ahead_decay` and `state_dtype`.

    `lr` may also be given as `learning_rate`, or by position. Any number may be one of optax's schedules.

    Examples:
        >>> from nesterov.rules import rule
        >>> @rule()
        ... def sign_descent(xp, weight, grad, state, t, *, lr=0.1):
        ...     return lr * xp.sign(grad)
        >>> optimizer = from_rule(sign_descent)(0.5)
        >>> update, _ = optimizer.update(3.0, optimizer.init(0.0))
        >>> float(update)
        -0.5
    """
    require_rule(rule)
    signature = _signature(rule)

    def optimizer(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        try:
            keywords = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{rule.__name__}() {error}") from None
        renames, state_dtype = Renames(), keywords.pop("state_dtype", None)
        if "lr" in rule.keywords:
            rates = {name: rate for name in ("learning_rate", "lr") if (rate := keywords.pop(name, None)) is not None}
            if len(rates) > 1:
                raise TypeError(f"{rule.__name__}() takes learning_rate or lr, not both")
            renames = Renames(**dict.fromkeys(rates, "lr"))
            keywords |= renames.keywords(rates)
        whole, given = look_ahead.as_asked(rule, keywords)
        check(whole, given, renames, lenient=False)
        return optax.chain(scale_by_rule(whole, given, state_dtype=state_dtype), optax.scale(-1))

    optimizer.__name__ = optimizer.__qualname__ = rule.__name__
    optimizer.__doc__ = rule.__doc__
    optimizer.__signature__ = signature  # type: ignore[attr-defined]
    return optimizer
