"""Runs a graph's passes on lists of tensors."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nesterov._torch_compat import FOREACH

from ..evaluation import Evaluation
from ..graph import Pass
from ..nodes import Node, Operand, Scope, operands_of
from .instructions import Instruction, Listing, execute, listing
from .operations import cast, has_float64, library_on
from .portions import Portion, Portions

__all__ = ["Deferred", "PlainBatch", "has_float64"]


class Deferred(NamedTuple):
    """The arithmetic on the elements, left for a caller that `torch.compile` is tracing."""

    instructions: tuple[Instruction, ...]
    slots: list[Any]

    def __call__(self) -> None:
        with torch.no_grad():
            execute(self.instructions, [*self.slots])


class PlainBatch:
    """For real tensors of any layout on one device. `orders` says how each one's elements are numbered."""

    def __init__(self, lengths: Sequence[int], orders: Sequence[tuple[int, ...]], device: torch.device) -> None:
        self._count, self._device = len(lengths), device
        self._portions, self._library = Portions(lengths, orders, device), library_on(device)

    def run(self, one_pass: Pass, inputs: Mapping[str, Any], deferred: list[Deferred] | None = None) -> list[Tensor]:
        """Returns each reduction's totals. Where gradients are enabled, they flow through the pass.

        An operand in memory is a list of tensors. Any other is a number, or an array or a tensor of them.
        """
        differentiates = torch.is_grad_enabled()
        value = Evaluation(self._library, lambda operand: _per_tensor(inputs[operand.name]))
        with np.errstate(all="ignore"):
            proceed = value(one_pass.proceed)
            is_conditional = isinstance(proceed, Tensor)
            if not (is_conditional or proceed):
                return [self._joined([]) for _ in one_pass.reductions]
            zeros = frozenset(o for o in _settings_in(one_pass) if type(inputs[o.name]) is float and not inputs[o.name])
            steps = listing(one_pass, zeros, not differentiates, is_conditional)
            value.compute_on_host((*steps.numbers, *(new_counts := one_pass.counters).values()))
            numbers = {node: value(node) for node in steps.numbers}
            counters = [(inputs[operand.name], value(node)) for operand, node in new_counts.items()]
        if deferred is not None:  # a Python number would be compiled in
            numbers = {n: x if n.op == "constant" else cast(self._device, x, n.dtype) for n, x in numbers.items()}

        arrays = {operand: inputs[operand.name] for operand in steps.arrays}
        parts = []
        for portion in self._portions.of(arrays, steps.is_numbered, may_cut=not differentiates and deferred is None):
            slots = self._slots(steps, portion, numbers)
            if deferred is not None:
                deferred.append(Deferred(steps.instructions, slots))
            else:
                _execute_on_copies(steps, slots, one_pass) if differentiates else execute(steps.instructions, slots)
                parts.append((portion.members, [slots[total] for total in steps.totals]))
        for targets, new in counters:
            self._store(targets, new, proceed)
        return [
            self._joined([(members, totals[place]) for members, totals in parts], reduction.op)
            for place, reduction in enumerate(one_pass.reductions)
        ]

    def _slots(self, steps: Listing, portion: Portion, numbers: dict[Node, Any]) -> list[Any]:
        slots: list[Any] = [None] * steps.slots
        for node, slot in steps.inputs.items():
            if node.op == "index":
                like = next(tensors for o, tensors in portion.arrays.items() if o.scope == Scope.ELEMENT)
                slots[slot] = [_indices(tensor, portion.start) for tensor in like]
            elif node.varies:
                slots[slot] = portion.arrays[node.detail]
            elif isinstance(number := numbers[node], Tensor):
                slots[slot] = [*number[portion.members]] if number.dim() else number
            else:
                slots[slot] = (number[portion.members] if number.ndim else number).tolist()
        return slots

    def _store(self, counters: list[Tensor], new: Any, proceed: Any) -> None:
        if isinstance(proceed, Tensor):
            new, old = (cast(self._device, x, "float64") for x in (new, _per_tensor(counters)))
            new = torch.where(proceed, new, old)
        new = new if isinstance(new, Tensor) else torch.from_numpy(np.array(new))
        if torch.is_grad_enabled():
            for counter, value in zip(counters, new.expand(self._count), strict=True):
                counter.copy_(value)
        else:
            FOREACH["copy_"](counters, [*new] if new.dim() else [new] * self._count)

    def _joined(self, parts: list[tuple[slice, Tensor]], op: str = "sum") -> Tensor:
        """One float64 for each tensor, of which a large one has several parts."""
        by_first: dict[int, list[Tensor]] = {}
        for members, totals in parts:
            by_first.setdefault(members.start, []).append(totals if has_float64(totals.device) else totals.cpu())
        reduce = torch.sum if op == "sum" else torch.amax
        joined = [
            own[0].double() if len(own) == 1 else reduce(torch.stack(own).double(), 0) for own in by_first.values()
        ]
        return torch.cat(joined) if joined else torch.zeros(self._count, dtype=torch.float64, device="cpu")


def _execute_on_copies(steps: Listing, slots: list[Any], one_pass: Pass) -> None:
    """Autograd keeps the inputs, so the arithmetic reads copies of them, as they are about to be overwritten."""
    originals = {slot: slots[slot] for node, slot in steps.inputs.items() if node.varies}
    for slot, tensors in originals.items():
        slots[slot] = [tensor.clone() for tensor in tensors]
    arithmetic = len(steps.instructions) - len(one_pass.arrays)
    execute(steps.instructions[:arithmetic], slots)
    for slot, tensors in originals.items():
        slots[slot] = tensors
    execute(steps.instructions[arithmetic:], slots)


@cache
def _settings_in(one_pass: Pass) -> list[Operand]:
    return [operand for operand in operands_of(one_pass.body()) if operand.scope == Scope.SETTING]


@cache
def _numpy_type(dtype: torch.dtype) -> Any:
    return np.dtype(str(dtype).removeprefix("torch.")).type


def _per_tensor(value: Any) -> Any:
    """NumPy's arithmetic is far quicker than torch's, where it costs no gradient and no wait."""
    if type(value) is float:
        return np.float64(value)
    if isinstance(value, list) and isinstance(value[0], Tensor):
        if not value[0].is_cpu or (torch.is_grad_enabled() and any(counter.requires_grad for counter in value)):
            return torch.stack([counter.reshape(()) for counter in value])
        kind, numbers = _numpy_type(value[0].dtype), [*map(Tensor.item, value)]
        return kind(numbers[0]) if numbers.count(numbers[0]) == len(numbers) else np.array(numbers, kind)
    if isinstance(value, Tensor) and value.is_cpu and not value.requires_grad:
        return value.numpy()[()]
    return np.array(value, np.float64) if isinstance(value, list) else value


def _indices(like: Tensor, start: int) -> Tensor:
    wrapped = (start + 2**31) % 2**32 - 2**31
    return torch.arange(like.numel(), dtype=torch.int32, device=like.device).add_(wrapped).view(like.shape)
