"""Divides tensors into portions of bounded size, which bounds the temporaries of the plain path."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..nodes import BLOCK, Operand, Scope

# On a processor a portion should stay in the cache. An accelerator takes more to fill.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**18, 2**24


class Portion(NamedTuple):
    """Several whole tensors, or a part of one."""

    members: slice
    arrays: dict[Operand, list[Tensor]]
    start: int = 0  # the first element of a part


class Portions:
    def __init__(self, lengths: Sequence[int], orders: Sequence[tuple[int, ...]], device: torch.device) -> None:
        self._lengths, self._orders = lengths, orders
        self._most = _CPU_ELEMENTS if device.type == "cpu" else _ACCELERATOR_ELEMENTS
        self._runs: list[slice] = []
        first, held = 0, 0
        for member, length in enumerate(lengths):
            if held + length > self._most and member > first:
                self._runs.append(slice(first, member))
                first, held = member, 0
            held += length
        self._runs.append(slice(first, len(lengths)))

    def of(self, arrays: Mapping[Operand, list[Tensor]], numbered: bool, may_cut: bool) -> Iterator[Portion]:
        """With `numbered`, the tensors are views whose row-major order is the order of their blocks."""
        for members in self._runs:
            own = {operand: tensors[members] for operand, tensors in arrays.items()}
            is_cut = may_cut and self._lengths[members.start] > self._most
            if numbered or is_cut:
                own = {operand: self._in_order(operand, tensors, members) for operand, tensors in own.items()}
            if is_cut:
                yield from self._parts(members, {operand: tensor for operand, (tensor,) in own.items()})
            else:
                yield Portion(members, own)

    def _in_order(self, operand: Operand, tensors: list[Tensor], members: slice) -> list[Tensor]:
        if operand.scope == Scope.BLOCK:  # a shard may have more scales than blocks
            return [
                t.view(-1)[: -(-length // BLOCK)] for t, length in zip(tensors, self._lengths[members], strict=True)
            ]
        return [
            t.permute(order) if order else t.view(1) for t, order in zip(tensors, self._orders[members], strict=True)
        ]

    def _parts(self, member: slice, arrays: dict[Operand, Tensor]) -> Iterator[Portion]:
        elements = {operand: tensor for operand, tensor in arrays.items() if operand.scope == Scope.ELEMENT}
        if all(tensor.is_contiguous() for tensor in elements.values()):
            elements = {operand: tensor.view(-1) for operand, tensor in elements.items()}
        row = math.prod(next(iter(elements.values())).shape[1:])
        whole_blocks = BLOCK // math.gcd(row, BLOCK)
        rows = max(1, self._most // row // whole_blocks) * whole_blocks
        parts = {
            o: elements[o].split(rows) if o in elements else t.split(rows * row // BLOCK) for o, t in arrays.items()
        }
        for number, views in enumerate(zip(*parts.values(), strict=True)):
            yield Portion(member, {o: [view] for o, view in zip(parts, views, strict=True)}, number * rows * row)
