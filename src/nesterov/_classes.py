"""The classes that `from_rule` makes: their names, signatures and pickles."""

import copyreg
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from nesterov.rules import Rule


class MadeFromRule(type):
    """Pickle cannot find such a class by its name, so it stores the call that makes it."""


def _reduced(made: MadeFromRule) -> Any:
    return vars(made).get("_made_by", made.__qualname__)  # a user's subclass has a name of its own


copyreg.pickle(MadeFromRule, _reduced)


def require_rule(rule: Any) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"from_rule takes a function that is decorated with @nesterov.rules.rule(...), not {rule!r}")


def signature_of(rule: Rule, first: list[str], added: Mapping[str, Any]) -> inspect.Signature:
    """The host's own arguments, the rule's keywords, of which a leading `lr` may go by position, and `added`."""
    if taken := rule.keywords.keys() & {*first, *added}:
        raise TypeError(f"{rule.__name__} has the keyword {min(taken)!r}, which this front end has itself; rename it")
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in first]
    for name, default in {**{name: keyword.default for name, keyword in rule.keywords.items()}, **added}.items():
        is_positional = name == "lr" and len(parameters) == len(first)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if is_positional else inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=default))
    return inspect.Signature(parameters)


def class_name(rule: Rule) -> str:
    return "".join(word[:1].upper() + word[1:] for word in rule.__name__.split("_"))


def made_class(
    maker: Callable[[Rule], type], rule: Rule, base: type, signature: inspect.Signature, start: Callable[..., None]
) -> Any:
    """A subclass of `base` whose constructor passes all its arguments to `start` by name, defaults included."""
    name = class_name(rule)

    def __init__(*args: Any, **keywords: Any) -> None:
        try:
            given = signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{name}() {error}") from None
        given.apply_defaults()
        start(**given.arguments)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    described = {"__module__": rule.__module__, "__doc__": rule.__doc__}
    return MadeFromRule(name, (base,), {**described, "__init__": __init__, "_rule": rule, "_made_by": (maker, (rule,))})
