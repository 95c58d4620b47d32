"""Steps matrices of one shape together, through a workspace of bounded size that all batches share."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nesterov.rules.muon import shape_factor

from . import _muon_sharding
from ._muon_programs import DIRECTION, DescentPass, DirectionPass
from ._muon_routes import matrix_shape, route_of
from ._orthogonalize import NewtonSchulz, orthogonalize_, working_dtype
from ._plan import Plan, State, staged
from ._recipe import Group, GroupReader, dtype_name
from ._views import is_sharded, local, memory_order

BATCH_ELEMENTS = {"cpu": 2**20}
"""A processor is quickest with a batch that stays in its cache. An accelerator needs a large one to fill it."""
_LARGE_BATCH = 2**25


class Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    shape: torch.Size
    order: tuple[int, ...]  # of the dimensions in the workspace
    matrix: tuple[int, int]
    device: torch.device
    sharding: Any
    iteration: NewtonSchulz
    factor: float


def _kind(param: Any, group: Group) -> Kind:
    route = route_of(group)
    matrix, order = matrix_shape(route, param.shape), memory_order(local(param))
    # Reordering columns, as channels_last does, commutes with orthogonalisation, so the kernels can keep it.
    if route != "flatten" or order[0] != 0 or is_sharded(param):
        order = tuple(range(param.dim()))
    sharding = (param.device_mesh, param.placements) if is_sharded(param) else None
    factor = shape_factor(group["adjust_lr_fn"], *matrix)
    return Kind(param.shape, order, matrix, param.device, sharding, iteration_of(group), factor)


def iteration_of(group: Group) -> NewtonSchulz:
    return NewtonSchulz(tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"])


class Batch:
    """Parameters of one kind, each given with the number of its group."""

    def __init__(
        self, reader: GroupReader, kind: Kind, members: Sequence[tuple[int, Tensor]], workspace: Tensor, ordinal: int
    ) -> None:
        self._kind, self._ordinal = kind, ordinal
        self._params = [param for _, param in members]
        self._by_group = [(number, [p for _, p in run]) for number, run in groupby(members, itemgetter(0))]
        self._passes: tuple[Any, Any] = DirectionPass(reader, dtype_name(workspace.dtype)), DescentPass(reader)
        self._direction: Plan | None = None
        self._descent: Plan | None = None
        self._factor = torch.tensor(kind.factor, dtype=torch.float64, device="cpu")

        first = self._params[0]
        shape = local(first).permute(kind.order).shape
        self._stack = workspace[: len(members) * shape.numel()].view(len(members), *shape)
        self._slots = [slot.movedim(tuple(range(len(shape))), kind.order) for slot in self._stack]
        if kind.sharding:
            self._slots = [_muon_sharding.sharded_like(first, slot) for slot in self._slots]

    def stage(self, all_groups: list[Group], state: State) -> Plan:
        """Check this step's inputs, and return the plan that reads the gradients."""
        groups = [{**all_groups[number], "params": params} for number, params in self._by_group]
        grads = [param.grad for param in self._params]
        self._present = [place for place, grad in enumerate(grads) if grad is not None]
        if self._present and any(self._params[place].is_complex() for place in self._present):
            raise RuntimeError("Muon does not support complex parameters")
        steps = [None if grad is None else slot for grad, slot in zip(grads, self._slots, strict=True)]
        direction, descent = self._passes
        # The descent goes first because it creates the state, of which the other pass sees only a copy.
        self._descent = staged(self._descent, descent, groups, state, steps, self._ordinal)
        lent = {p: {**state.get(p, {}), DIRECTION: slot} for p, slot in zip(self._params, self._slots, strict=True)}
        self._direction = staged(self._direction, direction, groups, lent, grads, self._ordinal + len(grads))
        return self._direction

    def run(self, grad_factor: Tensor | None) -> None:
        assert self._direction is not None
        assert self._descent is not None
        if not self._present:
            return
        self._direction.run(grad_factor)
        if len(self._present) == len(self._stack):
            self._orthogonalize(self._stack)
        else:
            self._stack[self._present] = self._orthogonalize(self._stack[self._present])
        # A factor of NaN skips a step, and 0 · NaN carries it over.
        self._descent.run(self._factor if grad_factor is None else self._factor + 0 * grad_factor)

    def _orthogonalize(self, stack: Tensor) -> Tensor:
        kind = self._kind

        def whole_matrices(tensors: Tensor) -> None:
            if tensors.numel():
                for part in tensors.view(-1, *kind.matrix).split(_capacity(kind.device, math.prod(kind.matrix))):
                    orthogonalize_(part, kind.iteration)

        if kind.sharding:
            _muon_sharding.apply_to_whole_matrices(whole_matrices, stack, self._params[0], kind.matrix)
        else:
            whole_matrices(stack)
        return stack


def _capacity(device: torch.device, elements: int) -> int:
    return max(1, BATCH_ELEMENTS.get(device.type, _LARGE_BATCH) // max(1, elements))


def batches_of(reader: GroupReader, groups: Sequence[Group], first_ordinal: int) -> list[Batch]:
    """Every process of a sharded model gets the same batches in the same order."""
    alike: dict[tuple[Kind, int], list[tuple[int, Tensor]]] = defaultdict(list)
    listings: Counter[Tensor] = Counter()
    for number, group in enumerate(groups):
        for param in group["params"]:
            listings[param] += 1  # as in torch, a parameter that is listed twice takes two steps in turn
            alike[_kind(param, group), listings[param]].append((number, param))

    divided, room = [], Counter[torch.device]()
    for (kind, _), members in alike.items():
        size = _capacity(kind.device, kind.shape.numel()) * (kind.sharding[0].size() if kind.sharding else 1)
        divided += [(kind, members[start : start + size]) for start in range(0, len(members), size)]
        room[kind.device] = max(room[kind.device], min(size, len(members)) * local(members[0][1]).numel())
    workspaces = {device: torch.zeros(n, dtype=working_dtype(device), device=device) for device, n in room.items()}

    batches = []
    for kind, members in divided:
        batches.append(Batch(reader, kind, members, workspaces[kind.device], first_ordinal))
        first_ordinal += 2 * len(members)  # each pass rounds with random bits of its own
    return batches
