"""Divides parameters between kernel calls and the plain path, and reuses that division while it holds."""

from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov.kernels.gpu import is_capturing
from nesterov.kernels.graph import Operand
from nesterov.kernels.step import sum_of_squares
from nesterov.rules import Hyper

from . import _first_use, _routing, _state
from ._fused import FusedRows, are_disjoint, is_resident, norm_signature, signature
from ._plain import PlainRow
from ._recipe import Group, GroupReader, Recipe
from ._row import Row, rows_of
from ._sharding import norm_group, share_of_norm

State = MutableMapping[Tensor, Any]

_params_of, _grad_of = itemgetter("params"), attrgetter("grad")


def staged(
    plan: "Plan | None",
    reader: GroupReader,
    groups: list[Group],
    state: State,
    grads: list[Any] | None = None,
    first_ordinal: int = 0,
) -> "Plan":
    """A plan that is ready to run: the given one if it still holds, or else a new one."""
    params = groups[0]["params"] if len(groups) == 1 else [*chain.from_iterable(map(_params_of, groups))]
    if grads is None:
        grads = [*map(_grad_of, params)]
    if plan is None or not plan.stage(reader, groups, state, params, grads):
        if any(is_capturing(device) for device in {param.device for param in params}):
            raise RuntimeError("a step cannot be captured before an ordinary one with the same tensors and options")
        plan, previous = Plan(reader, groups, state, grads, first_ordinal), plan
        plan.captured = previous.captured if previous else []
        if not plan.stage(reader, groups, state, params, grads):
            raise RuntimeError("parameters or their state changed while a step was being planned")
    return plan


class Plan:
    def __init__(
        self, reader: GroupReader, groups: list[Group], state: State, grads: list[Any], first_ordinal: int
    ) -> None:
        everything = rows_of(reader, groups, state, grads)
        stepping = [row for row in everything if row.grad is not None]
        _state.prepare(stepping, state)
        # Parameters that only miss this step keep their place, so that their return needs no new plan.
        rows = [row for row in everything if row.grad is not None or _may_return(row)]
        numbers = [*map(reader._numbers, groups)]
        self.clips = any(group.get("max_grad_norm") is not None for group in groups)

        batches, self._plain = _divide(rows, numbers)
        if not all(self._trusts(*key) for key in batches):
            _state.prepare(stepping, state)
            batches, self._plain = _divide(rows, numbers)
        self._fused = [FusedRows(members, key[0], first_ordinal) for key, members in batches.items()]
        self._idle = sorted(set(range(len(everything))) - {row.position for row in rows})
        self._unstarted = {row.position for row in stepping if row.is_uncounted_first_step()}
        self._first_ordinal = first_ordinal
        self._gpu = next((row.param.device for row in rows if row.param.is_cuda), None)
        self._capturable = all(row.param.is_cuda and groups[row.group].get("capturable", True) for row in rows)
        self.captured: list[FusedRows] = []  # CUDA graphs use their memory, so they outlive the plan

        self.params = [row.param for row in everything]
        self._ids = [*map(id, self.params)]
        self._options = self._read_options(reader, groups)
        self._residents = _residents(numbers)
        self._columns: list[Any] = [None] * len(Hyper._fields)
        self._snapshot: list[Group] | None = None
        self._plain_steps: list[tuple[int, PlainRow]] = []
        self._norm_shares: tuple[Any, list[float]] | None = None

    def stage(
        self, reader: GroupReader, groups: list[Group], state: State, params: list[Tensor], grads: list[Any]
    ) -> bool:
        """Read this step's inputs. False means that the plan no longer holds."""
        if [*map(id, params)] != self._ids:
            return False
        if self._gpu and is_capturing(self._gpu):
            self._begin_capture()
        if not self._same_groups(groups) and not self._stage_groups(reader, groups):
            return False
        if self._idle and any(grads[position] is not None for position in self._idle):
            return False
        moved = False
        for fused in self._fused:
            if not fused.stage(state, grads):
                return False
            moved |= fused.moved
        if moved and not are_disjoint(self._fused):
            return False
        return not self._plain or self._stage_plain(state, grads)

    def _trusts(self, operands: tuple[Operand, ...], recipe: Recipe, device: torch.device) -> bool:
        steps = _first_use.passes(recipe.program, operands, device)
        return steps and (not self.clips or _first_use.passes(sum_of_squares, norm_signature(operands), device))

    def _begin_capture(self) -> None:
        if not self._capturable:
            raise RuntimeError("to capture a step in a CUDA graph, every group needs capturable=True and CUDA tensors")
        self.captured += self._fused

    def _same_groups(self, groups: list[Group]) -> bool:
        try:
            return groups == self._snapshot
        except (RuntimeError, ValueError):  # the user keeps arrays in a group
            return False

    @staticmethod
    def _read_options(reader: GroupReader, groups: list[Group]) -> tuple[list[Any], list[int]]:
        return [*map(reader._options, groups)], [*map(len, map(_params_of, groups))]

    def _stage_groups(self, reader: GroupReader, groups: list[Group]) -> bool:
        self._snapshot = None
        if self._read_options(reader, groups) != self._options:
            return False
        self._numbers = [*map(reader._numbers, groups)]
        immutable = {*map(type, chain.from_iterable(self._numbers))} <= {float, int}
        if self._residents != ([] if immutable else _residents(self._numbers)):
            return False
        columns = [*zip(*self._numbers, strict=True)]
        for name, column, old in zip(Hyper._fields, columns, self._columns, strict=True):
            if not immutable or column != old:
                for fused in self._fused:
                    fused.set_number(name, column)
        self._columns = columns if immutable else [None] * len(columns)
        if immutable and all(type(group.get("betas", ())) is tuple for group in groups):
            self._snapshot = [{**group, "params": [*group["params"]]} for group in groups]
        return True

    def _stage_plain(self, state: State, grads: list[Any]) -> bool:
        self._plain_steps = []
        for planned, obstacle in self._plain:
            if (grad := grads[planned.position]) is None:
                continue
            row = replace(planned, grad=grad, state=state.get(planned.param, {}))
            _state.prepare([row], state)
            if obstacle != _routing.OVERLAP and not _routing.obstacle(row):
                return False
            row.started &= row.position not in self._unstarted
            step = PlainRow(row, self._numbers[row.group], self._first_ordinal + row.position)
            self._plain_steps.append((row.position, step))
        return True

    def sums_of_squares(self) -> tuple[list[Tensor], Any]:
        """Parts of the squared gradient norm, and the process group that holds the other parts."""
        if self._norm_shares is None:
            group = norm_group(self.params)
            self._norm_shares = group, [share_of_norm(param, group) for param in self.params]
        group, shares = self._norm_shares
        sums = [fused.sum_of_squares(shares) for fused in self._fused]
        return sums + [step.sum_of_squares(shares[position]) for position, step in self._plain_steps], group

    def run(self, grad_factor: Tensor | None = None) -> None:
        self._unstarted.clear()
        for fused in self._fused:
            fused.run(grad_factor)
        if self._plain_steps:
            steps, self._plain_steps = self._plain_steps, []
            for _, step in steps:
                step.run(grad_factor)
            torch.autograd.graph.increment_version([step.param for _, step in steps])


def _divide(rows: list[Row], numbers: list[Any]) -> tuple[dict[Any, list[Row]], list[tuple[Row, str]]]:
    """The rows of each kernel call, and the plain rows with their reasons."""
    batches: dict[Any, list[Row]] = defaultdict(list)
    plain = []
    for row, obstacle in zip(rows, _routing.obstacles(rows), strict=True):
        if obstacle:
            plain.append((replace(row, grad=None, state={}, started=True), obstacle))
        else:
            batches[signature(row, numbers[row.group]), row.recipe, row.param.device].append(row)
    return batches, plain


def _may_return(row: Row) -> bool:
    return row.param.requires_grad and not is_lazy(row.param) and _state.conforms(row) and not _state.state_fault(row)


def _residents(numbers: Sequence[Sequence[Any]]) -> list[Any]:
    """What a kernel assumes of the hyperparameters that it reads in place."""
    flat = enumerate(chain.from_iterable(numbers))
    return [(place, x.dtype, x.device, x.numel()) for place, x in flat if is_resident(x)]
