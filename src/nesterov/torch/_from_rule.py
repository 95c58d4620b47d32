"""Makes an optimizer of a user's rule."""

from functools import cache
from typing import Any

from torch.optim import Optimizer

from nesterov._classes import made_class, require_rule, signature_of
from nesterov.rules import Rule

from ._configuration import as_meant
from ._groups import STAGE_EXTRAS
from ._optimizer import FusedOptimizer

_TORCH_KEYWORDS = {"maximize": False, "foreach": None, "capturable": False, "differentiable": False}


class _FromRule(FusedOptimizer):
    _default_variant, _follows_torch = None, False

    def _begin(self, params: Any, fused: bool | None, **settings: Any) -> None:
        settings = {name: as_meant(name, value, self._rule) for name, value in settings.items()}
        extras = {name: settings.pop(name) for name in STAGE_EXTRAS}
        Optimizer.__init__(self, params, settings)
        self._adopt(extras, fused)


@cache
def from_rule(rule: Rule) -> type[Any]:
    """An optimizer class whose keywords are the rule's, `maximize`, `capturable`, `differentiable` and `fused`.

    It also has the keywords of `FusedOptimizer` for storage, clipping and averaging, and all its methods.

    Examples:
        >>> import torch
        >>> from nesterov.rules import rule
        >>> @rule()
        ... def sign_descent(xp, weight, grad, state, t, *, lr=0.1):
        ...     return lr * xp.sign(grad)
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.sum().backward()
        >>> from_rule(sign_descent)([weight], lr=0.5, max_grad_norm=1.0).step()
        >>> weight.item()
        -0.5
    """
    require_rule(rule)
    signature = signature_of(rule, ["self", "params"], {**_TORCH_KEYWORDS, "fused": None, **STAGE_EXTRAS})
    made: type[_FromRule] = made_class(from_rule, rule, _FromRule, signature, _FromRule._begin)
    made._required_keys = tuple(rule.keywords.keys() & {"lr"})
    return made
