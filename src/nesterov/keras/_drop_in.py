"""What the replacements for Keras's own optimizers have in common."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from nesterov.rules import Array

from ._optimizer import RuleOptimizer

MomentumSchedule: TypeAlias = Callable[[Array], Array] | None


class DropInOptimizer(RuleOptimizer):
    _follows_keras = True
    _fixed_once_built = ("variant",)

    def __init__(
        self,
        learning_rate: Any,
        own: Mapping[str, Any],
        weight_decay: float | None,
        variant: str,
        momentum_schedule: MomentumSchedule,
        common: Mapping[str, Any],
    ) -> None:
        arguments = {**own, "weight_decay": weight_decay, "variant": variant, "momentum_schedule": momentum_schedule}
        super().__init__(learning_rate, arguments, **common)

    def _keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {**super()._keywords(arguments), "decoupled_weight_decay": True}
