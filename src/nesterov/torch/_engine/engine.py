"""The one sequence of every step: read the groups, stage, measure the gradient, and write."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any, Protocol

import torch

from nesterov.kernels.whole import ProcessLock, holding_signals, natively

from . import backends
from .calls import Staged
from .plan import Plan
from .planner import Planner, Roster
from .recipe import Group, Reader, Reading
from .sharding import Processes
from .state import AVERAGE, State, install

_params_of, _grad_of, _is_trained = itemgetter("params"), attrgetter("grad"), attrgetter("requires_grad")
_recipe_of, _limit_of = attrgetter("recipe"), attrgetter("limit")
_MOST_PLANS = 256


class Gate(Protocol):
    def __call__(
        self, limit: float | None, squares: list[list[Any]], holders: Processes | None
    ) -> tuple[Any, Callable[[], object]]:
        """What to multiply the gradients by, or NaN to skip the step, and a native function that records it."""


def common_limit(limits: Sequence[Any]) -> Any:
    if limits.count(limits[0]) != len(limits):
        raise ValueError(f"max_grad_norm limits the norm over all groups, so they must agree; they have {limits}")
    return limits[0]


class Engine:
    """All that it remembers is replaced whole, and only saves work: a new engine would take the same step."""

    def __init__(self) -> None:
        self._reader, self._lock = Reader(), ProcessLock()
        self._planning: tuple[Any, Planner, dict[Any, Plan]] | None = None
        self._summary: tuple[list[Reading], list[Any], Any] = [], [], None
        self._captured: list[Plan] = []  # CUDA graphs use their memory

    def step(
        self,
        groups: list[Group],
        state: State,
        read: Callable[[Group], Reading],
        *,
        grads: list[Any] | None = None,
        gate: Gate | None = None,
        is_scaled: bool = False,
        with_idle: bool = True,
        first: Callable[[Any], object] | None = None,
        deferred: list[Any] | None = None,
    ) -> None:
        """Step the parameters that have gradients, or raise and change no value.

        `first` is called with the gradients' factor, as the first of the step's writes. `deferred` collects
        arithmetic for `torch.compile` to trace.
        """
        with self._lock():
            readings = self._reader.read(groups, read)
            planner, plans, limit = self._planner(groups, readings, is_scaled)
            params = planner.roster.params
            grads = [*map(_grad_of, params)] if grads is None else grads
            present, with_idle = bytes(map(is_not, grads, repeat(None))), with_idle and planner.has_idle_work
            key = present + bytes(map(_is_trained, params)) if with_idle else present

            plan = plans.get(key)
            if plan is None or (staged := plan.stage(state, grads, readings)) is None:
                plan = planner.plan(state, grads, present, with_idle)
                if (staged := plan.stage(state, grads, readings)) is None:
                    raise RuntimeError("parameters or their state changed while a step was being planned")
                if not plans:
                    _forget_averages(planner.roster, state)
                elif len(plans) >= _MOST_PLANS:
                    del plans[next(iter(plans))]
                plans[key] = plan
            if plan.is_being_captured():
                self._captured.append(plan)

            factor, writes = None, []
            if gate and planner.roster.is_gated:
                factor, record = gate(limit, plan.squares(staged), plan.holders)
                writes.append(record)
            if first:
                writes.append(partial(first, factor))
            self._write(plan, staged, factor, writes, deferred, plan.is_native and not first)

    @staticmethod
    def _write(plan: Plan, staged: list[Staged], factor: Any, writes: list[Any], deferred: Any, native: bool) -> None:
        for call, inputs in zip(plan.calls, staged, strict=True):
            writes += call.prepare(inputs, factor, deferred)
            if call.drops_count:
                writes += [partial(held.pop, "step", None) for held in inputs.states]
        torch.autograd.graph.increment_version(plan.written)
        natively(writes) if native else holding_signals(partial(natively, writes))

    def _planner(
        self, groups: list[Group], readings: list[Reading], is_scaled: bool
    ) -> tuple[Planner, dict[Any, Plan], Any]:
        summarised, recipes, limit = self._summary
        if readings is not summarised:
            recipes, limit = [*map(_recipe_of, readings)], common_limit([*map(_limit_of, readings)])
            self._summary = readings, recipes, limit
        lists = [*map(_params_of, groups)]
        params = lists[0] if len(lists) == 1 else [*chain.from_iterable(lists)]
        process = torch.get_num_threads(), os.getpid(), backends.availability()
        conditions = recipes, [*map(len, lists)], limit is None, is_scaled, process
        if self._planning is not None:
            planned_for, planner, plans = self._planning
            if conditions == planned_for and all(map(is_, params, planner.roster.params)):
                return planner, plans, limit
        numbers = [number for number, members in enumerate(lists) for _ in members]
        planner = Planner(Roster([*params], numbers, recipes, is_scaled or limit is not None, limit is not None))
        self._planning = conditions, planner, (plans := {})
        return planner, plans, limit


def _forget_averages(roster: Roster, state: State) -> None:
    """An average that has missed a step is not one any more."""
    for param, group in zip(roster.params, roster.groups, strict=True):
        if not roster.recipes[group].buffers.averaged and AVERAGE[0] in (held := state.get(param, {})):
            install(state, param, {name: value for name, value in held.items() if name not in AVERAGE})
