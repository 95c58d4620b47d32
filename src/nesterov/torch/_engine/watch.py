"""The checks that make raw addresses safe.

Nothing from an earlier step is trusted. At each step every tensor is fetched again from where the user can replace
it. Its type, dtype, device, sizes, strides and address must be as they were found, or no call is made.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from nesterov import _torch_compat

from .member import Member, address_if_any
from .sharding import placed_like
from .state import State
from .views import is_sharded, local

Fetched = tuple[list[Tensor], list[Tensor], list[Any], list[int]]
"""The weights and state operand by operand, the gradients, each weight's dict of state, and the gradients' addresses.
While it lives, no other thread can free them."""


class Watch:
    """For members with the same operands. It keeps no gradient or array of state alive."""

    def __init__(
        self, members: Sequence[Member], params: list[Tensor], positions: list[int], is_like: Callable[..., bool]
    ) -> None:
        first = members[0].form
        self.params, self.is_like, self._members = params, is_like, members
        self._positions = positions if first.has_grad else []
        self._is_sharded = is_sharded(params[0])
        self._address = Tensor.data_ptr if first.is_plain_memory else address_if_any
        self._arrays, self._counters = [*map(itemgetter, first.arrays)], [*map(itemgetter, first.counters)]
        self._codes = [*map(itemgetter, first.coded)]
        self.addresses = _by_operand(members, "addresses")
        self._versions = _by_operand(members, "versions") if self._codes else []
        self._written = frozenset([0, *self.addresses])

    def fetch(self, state: State, all_grads: list[Any]) -> Fetched | None:
        """None means that something has changed."""
        tensors, address = self.params.copy(), self._address
        states: list[Any] = [*map(state.get, tensors)] if self._arrays or self._counters else []
        grads = all_grads if len(all_grads) == len(self._positions) else [*map(all_grads.__getitem__, self._positions)]
        try:
            for getter in self._arrays:
                tensors += map(getter, states)
            if self._is_sharded:
                tensors, grads = [*map(local, tensors)], [*map(local, map(placed_like, grads, self.params))]
            if not self.is_like(*tensors, *grads):
                return None
            for getter in self._counters:  # members keep theirs alive, so nothing else can take their addresses
                tensors += map(getter, states)
            if [*map(address, tensors)] != self.addresses:
                return None
        except (KeyError, TypeError, RuntimeError):
            return None
        if self._codes and self._versions != self._versions_in(states):
            return None
        return tensors, grads, states, [*map(address, grads)]

    def _versions_in(self, states: list[Any]) -> list[int]:
        return [*map(_torch_compat.version_reader(), chain.from_iterable(map(get, states) for get in self._codes))]

    def are_apart(self, grads: list[Tensor], addresses: list[int]) -> bool:
        """A gradient lies elsewhere at every step, but never at 0 or where a step writes."""
        return self._written.isdisjoint(addresses) or all(
            address not in self._written or not grad.numel() for address, grad in zip(addresses, grads, strict=True)
        )


def _by_operand(members: Sequence[Member], field: str) -> list[int]:
    return [*chain.from_iterable(zip(*map(attrgetter(field), members), strict=True))]
