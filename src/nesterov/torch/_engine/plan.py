"""The calls that make up a step for one set of parameters that have gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nesterov.kernels.gpu import is_capturing

from .calls import Call
from .kernel_call import KernelCall
from .member import Member
from .recipe import Reading
from .sharding import Processes, share_of_norm
from .state import State


class Plan:
    """If anything that it was made for changes, `stage` says so, and it is not used."""

    def __init__(self, calls: Sequence[Call], positions: list[int], holders: Processes | None) -> None:
        self.calls, self.positions, self.holders = calls, positions, holders
        self.is_native = all(call.is_native for call in calls)
        self.gpu = next((call.device for call in calls if call.device.type == "cuda"), None)
        self.is_movable = all(type(call) is KernelCall and not (call.stack or call.drops_count) for call in calls)
        self._moving = [call for call in calls if any(o.name == "weight" for o in call.graph.passes[-1].stores)]
        self._shares = [share_of_norm(call.watch.params[0], holders) if holders else 1.0 for call in calls]
        places = {position: place for place, position in enumerate(positions)}
        self._places = [[places[position] for position in call.positions] for call in calls]
        self.written = self._written()

    def _written(self) -> list[Tensor]:
        return [param for call in self._moving for param in call.watch.params]

    def move_to(self, members: list[Member], params: list[Tensor], positions: list[int]) -> None:
        """Take on other parameters that have the same forms and groups, as the next experts of a mixture do."""
        for call, places in zip(self.calls, self._places, strict=True):
            assert isinstance(call, KernelCall)
            call.point_at([members[i] for i in places], [params[i] for i in places], [positions[i] for i in places])
        self.positions, self.written = positions, self._written()

    def stage(self, state: State, grads: list[Any], readings: list[Reading]) -> list[Any] | None:
        staged = []
        for call in self.calls:
            if (inputs := call.stage(state, grads, readings)) is None:
                return None
            staged.append(inputs)
        return staged

    def is_being_captured(self) -> bool:
        if self.gpu is None or not is_capturing(self.gpu):
            return False
        if not all(call.device.type == "cuda" and call.recipe.capturable is not False for call in self.calls):
            raise RuntimeError("to capture a step in a CUDA graph, every group needs capturable=True and CUDA tensors")
        self.is_movable = False
        return True

    def squares(self, staged: list[Any]) -> list[list[Any]]:
        """Each call's parts in the squared norm of the gradient, with replicas counted once."""
        return [
            [totals.sum() * share if share != 1 else totals.sum() for totals in call.measure(inputs)]
            for call, inputs, share in zip(self.calls, staged, self._shares, strict=True)
        ]
