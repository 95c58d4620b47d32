"""Steps matrices of one shape together, through a workspace of bounded size that all batches share."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nesterov.rules.muon import shape_factor

from . import _muon_sharding
from ._muon_programs import DIRECTION, DescentPass, DirectionPass
from ._muon_routes import matrix_shape, route_of
from ._orthogonalize import NewtonSchulz, Orthogonalizer, working_dtype
from ._plan import Plan, State, staged
from ._recipe import Group, GroupReader, dtype_name
from ._views import is_sharded, local, memory_order

Members: TypeAlias = Sequence[tuple[int, Tensor]]
"""Parameters, each with the number of its group."""

# A processor gains little from a larger batch. An accelerator takes more to fill.
_CPU_BATCH_ELEMENTS, _ACCELERATOR_BATCH_ELEMENTS = 2**21, 2**25


class Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    shape: torch.Size
    order: tuple[int, ...]  # of the dimensions in the workspace
    matrix: tuple[int, int]  # rows and columns, in that order of dimensions
    device: torch.device
    sharding: Any
    iteration: NewtonSchulz
    factor: float


def layout_of(group: Group) -> tuple[Any, ...]:
    """A quick stand-in for the kinds of a group's parameters: while it stays equal, so do they."""
    options = group.get("route"), *group["ns_coefficients"], group["ns_steps"], group["eps"], group["adjust_lr_fn"]
    return options, [(id(param), param.shape, param.stride(), param.device) for param in group["params"]]


def _kind_of(param: Any, group: Group) -> Kind:
    if param.is_complex():
        raise RuntimeError("Muon does not support complex parameters")
    route, row_major = route_of(group), tuple(range(param.dim()))
    rows, columns = matrix = matrix_shape(route, param.shape)
    sharding = (param.device_mesh, param.placements) if is_sharded(param) else None
    # The kernels need the weight's own order. Orthogonalisation commutes with transposing and with reordering
    # columns, as channels_last does, so those orders can stay.
    order = row_major if sharding else memory_order(param)
    if route != "flatten" and order == (*row_major[:-2], row_major[-1], row_major[-2]):
        matrix = columns, rows
    elif route != "flatten" or order[0] != 0:
        order = row_major
    iteration = NewtonSchulz(tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"])
    factor = shape_factor(group["adjust_lr_fn"], rows, columns)
    return Kind(param.shape, order, matrix, param.device, sharding, iteration, factor)


class Batch:
    """Each parameter has a slot in one stack, where its direction is written, orthogonalised and read."""

    def __init__(
        self, kind: Kind, members: Members, workspace: Tensor, orthogonalizer: Orthogonalizer, first_ordinal: int
    ) -> None:
        self._kind, self._orthogonalizer, self._first_ordinal = kind, orthogonalizer, first_ordinal
        self._params = [param for _, param in members]
        self._by_group = [(number, [p for _, p in run]) for number, run in groupby(members, itemgetter(0))]
        self._factor = torch.tensor(kind.factor, dtype=torch.float64, device="cpu")
        self._direction: Plan | None = None
        self._descent: Plan | None = None
        self._present: list[int] = []

        shape = local(self._params[0]).permute(kind.order).shape
        self._stack = workspace[: len(members) * shape.numel()].view(len(members), *shape)
        self._slots = [slot.movedim(tuple(range(len(shape))), kind.order) for slot in self._stack]
        if kind.sharding:
            self._slots = [_muon_sharding.sharded_like(self._params[0], slot) for slot in self._slots]

    def stage(self, reader: GroupReader, all_groups: list[Group], state: State) -> Plan:
        """Check this step's inputs, and return the plan that reads the gradients."""
        groups = [{**all_groups[number], "params": params} for number, params in self._by_group]
        grads = [param.grad for param in self._params]
        self._present = [place for place, grad in enumerate(grads) if grad is not None]
        steps = [None if grad is None else slot for grad, slot in zip(grads, self._slots, strict=True)]
        # The descent is staged first because that creates the state, of which the other pass sees only a copy.
        self._descent = staged(self._descent, DescentPass(reader), groups, state, steps, self._first_ordinal)
        lent = {p: {**state.get(p, {}), DIRECTION: slot} for p, slot in zip(self._params, self._slots, strict=True)}
        first_pass = DirectionPass(reader, dtype_name(self._stack.dtype))
        self._direction = staged(self._direction, first_pass, groups, lent, grads, self._first_ordinal + len(grads))
        return self._direction

    def run(self, grad_factor: Tensor | None) -> None:
        if not (self._present and self._direction and self._descent):
            return
        self._direction.run(grad_factor)
        if len(self._present) == len(self._params):
            self._orthogonalize(self._stack)
        else:
            self._stack[self._present] = self._orthogonalize(self._stack[self._present])
        # A factor of NaN skips a step, and 0 · NaN carries it over.
        self._descent.run(self._factor if grad_factor is None else self._factor + 0 * grad_factor)

    def _orthogonalize(self, stack: Tensor) -> Tensor:
        if self._kind.sharding:
            _muon_sharding.change_whole_matrices(self._orthogonalize_whole, stack, self._params[0], self._kind.matrix)
        else:
            self._orthogonalize_whole(stack)
        return stack

    def _orthogonalize_whole(self, stack: Tensor) -> None:
        kind = self._kind
        if stack.numel():  # one parameter may stack more matrices than a batch should have
            for part in stack.view(-1, *kind.matrix).split(_capacity(kind.device, math.prod(kind.matrix))):
                self._orthogonalizer(part, kind.iteration)


def batches_of(groups: Sequence[Group], first_ordinal: int) -> list[Batch]:
    """Every process of a sharded model gets the same batches in the same order."""
    divided = [(kind, members, _storage_for(kind, len(members))) for kind, members in _divide(groups)]
    room: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for _, members, storage in divided:
        room[storage] = max(room[storage], len(members) * local(members[0][1]).numel())
    workspaces = {(device, dtype): torch.zeros(n, device=device, dtype=dtype) for (device, dtype), n in room.items()}

    batches, orthogonalizer = [], Orthogonalizer()
    for kind, members, storage in divided:
        batches.append(Batch(kind, members, workspaces[storage], orthogonalizer, first_ordinal))
        first_ordinal += 2 * len(members)  # each pass rounds with random bits of its own
    return batches


def _divide(groups: Sequence[Group]) -> Iterator[tuple[Kind, Members]]:
    alike = defaultdict(list)
    listings: Counter[Tensor] = Counter()
    for number, group in enumerate(groups):
        for param in group["params"]:
            listings[param] += 1  # as in torch, a parameter that is listed twice takes two steps in turn
            alike[_kind_of(param, group), listings[param]].append((number, param))
    for (kind, _), members in alike.items():
        processes = kind.sharding[0].size() if kind.sharding else 1
        size = processes * _capacity(kind.device, kind.shape.numel())
        yield from ((kind, members[start : start + size]) for start in range(0, len(members), size))


def _storage_for(kind: Kind, members: int) -> tuple[torch.device, torch.dtype]:
    matrices = members * kind.shape.numel() // max(1, math.prod(kind.matrix))
    return kind.device, working_dtype(kind.device, matrices, kind.matrix)


def _capacity(device: torch.device, elements: int) -> int:
    budget = _CPU_BATCH_ELEMENTS if device.type == "cpu" else _ACCELERATOR_BATCH_ELEMENTS
    return max(1, budget // max(1, elements))
