"""The one sequence of every step: read the groups, stage, measure the gradient, and write."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, is_
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from nesterov.kernels.whole import ProcessLock, holding_signals, natively

from . import backends
from .calls import Write
from .plan import Plan
from .planner import Planner
from .recipe import Group, Reader, Reading, all_params, params_of
from .roster import Roster
from .sharding import Processes, holders_of_all
from .state import State

_recipe_of, _limit_of = attrgetter("recipe"), attrgetter("limit")


class Gate(Protocol):
    def __call__(self, limit: Any, squares: list[list[Any]], holders: Processes | None) -> tuple[Any, Write]:
        """What to multiply the gradients by, or NaN to skip the step, and a native function that records it."""


def common_limit(limits: Sequence[Any]) -> Any:
    if limits.count(limits[0]) != len(limits):
        raise ValueError(f"max_grad_norm limits the norm over all groups, so they must agree; they have {limits}")
    return limits[0]


class Engine:
    """All that it remembers only saves work: a new engine would take the same step."""

    def __init__(self) -> None:
        self._reader, self.lock = Reader(), ProcessLock()
        self._summary: tuple[list[Reading], list[Any], Any] = [], [], None
        self._planning: tuple[Any, Any] = None, None  # the conditions, and the planner for them
        self._set_aside: dict[int, tuple[Any, Planner]] = {}  # the same for other parameters, by the first of them
        self._captured: list[Plan] = []  # CUDA graphs use their memory

    def step(
        self,
        groups: list[Group],
        state: State,
        read: Callable[[Group], Reading],
        gate: Gate | None = None,
        is_scaled: bool = False,
        with_idle: bool = True,
        *,
        grads: list[Any] | None = None,
        only: list[Tensor] | None = None,
        first: Callable[[Any], object] | None = None,
        deferred: list[Any] | None = None,
    ) -> None:
        """Step the parameters that have gradients, or raise and change no value.

        `grads` take the place of the parameters' own, and `only` has the parameters whose gradients count and are then
        dropped. `first` is called with the gradients' factor, as the first of the step's writes. `deferred` collects
        arithmetic for `torch.compile` to trace.
        """
        with self.lock():
            readings = self._reader.read(groups, read)
            params = groups[0]["params"] if len(groups) == 1 else all_params(groups)
            conditions, limit = self._conditions(groups, readings, is_scaled)
            planned_for, planner = self._planning
            if conditions != planned_for or (found := planner.gradients(params, grads, only)) is None:
                planner = self._other_planner(conditions, params, state)
                found = planner.gradients(params, grads, only)
            plan, staged = planner.ready(state, *found, readings, with_idle)
            if plan.gpu is not None and plan.is_being_captured():
                self._captured.append(plan)

            factor, writes = None, []
            if gate and planner.roster.is_gated:
                factor, record = gate(limit, plan.squares(staged), plan.holders)
                writes.append(record)
            if first:
                writes.append(partial(first, factor))
            for call, inputs in zip(plan.calls, staged):  # noqa: B905  (`strict` costs as much as the rest of the line)
                writes += call.prepare(inputs, factor, deferred)
            if only:
                writes += [partial(setattr, param, "grad", None) for param in only]
            increment_version(plan.written)
            if plan.is_native and not first:
                natively(writes)
            else:
                holding_signals(partial(natively, writes))

    def _conditions(self, groups: list[Group], readings: list[Reading], is_scaled: bool) -> tuple[Any, Any]:
        """All but the parameters that a planner is made for, and the limit of the gradient's norm."""
        summarised, recipes, limit = self._summary
        if readings is not summarised:
            recipes, limit = [*map(_recipe_of, readings)], common_limit([*map(_limit_of, readings)])
            self._summary = readings, recipes, limit
        sizes, process = [*map(len, map(params_of, groups))], (torch.get_num_threads(), os.getpid(), backends.epoch())
        return (recipes, sizes, limit is not None, is_scaled, process), limit

    def _other_planner(self, conditions: Any, params: list[Tensor], state: State) -> Any:
        """DeepSpeed shows one group at a time, so a planner is set aside for as long as its parameters have state."""
        known = [*self._set_aside.values(), self._planning] if self._planning[1] else []
        self._set_aside = {
            id(planner.roster.params[0]): (planned_for, planner)
            for planned_for, planner in known
            if planner.roster.params and all(map(state.__contains__, planner.roster.params))
        }
        planned_for, planner = self._set_aside.pop(id(params[0]) if params else 0, (None, None))
        if planner is None or planned_for != conditions or not all(map(is_, params, planner.roster.params)):
            recipes, sizes, is_clipped, is_scaled, _ = conditions
            numbers = [number for number, size in enumerate(sizes) for _ in range(size)]
            roster = Roster([*params], numbers, recipes, is_gated=is_scaled or is_clipped)
            planner = Planner(roster, holders_of_all(params) if is_clipped else None)
        self._planning = conditions, planner
        return planner
