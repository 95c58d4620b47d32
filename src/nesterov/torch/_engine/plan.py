"""The calls that make up a step for one set of parameters that have gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nesterov.kernels.gpu import is_capturing

from .calls import Call, Staged
from .recipe import Reading
from .sharding import Processes, share_of_norm
from .state import State


class Plan:
    """It never changes. If anything that it was made for does, `stage` says so and a new one is made."""

    def __init__(self, calls: Sequence[Call], holders: Processes | None) -> None:
        self.calls, self.holders = calls, holders
        moving = [call for call in calls if any(operand.name == "weight" for operand in call.graph.passes[-1].stores)]
        self.written: list[Tensor] = [param for call in moving for param in call.params]
        self.is_native = all(call.is_native for call in calls)
        self._gpu = next((call.device for call in calls if call.device.type == "cuda"), None)
        self._shares = [share_of_norm(call.params[0], holders) if holders else 1.0 for call in calls]

    def stage(self, state: State, grads: list[Any], readings: list[Reading]) -> list[Staged] | None:
        staged = [call.stage(state, grads, readings) for call in self.calls]
        return None if None in staged else staged  # type: ignore[return-value]

    def is_being_captured(self) -> bool:
        if self._gpu is None or not is_capturing(self._gpu):
            return False
        if not all(call.device.type == "cuda" and call.recipe.capturable is not False for call in self.calls):
            raise RuntimeError("to capture a step in a CUDA graph, every group needs capturable=True and CUDA tensors")
        return True

    def squares(self, staged: list[Staged]) -> list[list[Any]]:
        """Each call's parts in the squared norm of the gradient, with replicas counted once."""
        return [
            [totals.sum() * share if share != 1 else totals.sum() for totals in call.measure(inputs)]
            for call, inputs, share in zip(self.calls, staged, self._shares, strict=True)
        ]
