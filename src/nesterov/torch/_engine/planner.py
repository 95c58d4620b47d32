"""Finds the plan for the parameters that have gradients: one that it has, one that it can move, or a new one."""

from contextlib import suppress
from itertools import chain, compress
from operator import add, attrgetter, is_, le
from typing import Any, TypeAlias

from torch import Tensor

from nesterov.kernels.gpu import is_capturing

from .member import Member
from .plan import Plan
from .recipe import Reading
from .roster import Roster
from .routing import KernelsFailed, calls_for, obstacles
from .sharding import Processes
from .state import AVERAGE, State, install
from .workspace import Workspace

Ready: TypeAlias = tuple[Plan, list[Any]]
"""A plan, and its inputs for this step."""

_MOST_PLANS = 256
_is_trained, _form_of = attrgetter("requires_grad"), attrgetter("form")


class Planner:
    """A plan is remembered only once it is complete, and is taken out before it is moved."""

    def __init__(self, roster: Roster, holders: Processes | None) -> None:
        self.roster, self._holders, self._workspace = roster, holders, Workspace()
        self.has_idle_work = any(recipe.idle for recipe in roster.recipes)
        self.for_everyone: Plan | None = None
        self._plans: dict[Any, Plan] = {}  # by which parameters have gradients
        self._movable: dict[Any, Plan] = {}  # by the forms and groups of their members
        self._met_once: set[int] = set()
        self._expects_few = False

    def gradients(
        self, params: list[Tensor], grads: list[Any] | None, only: list[Tensor] | None
    ) -> tuple[list[Any], list[int] | None] | None:
        """Each parameter's gradient, and the positions that have one if that is known already.

        None means that these are not the roster's parameters. Where few of many have gradients, as in a mixture of
        experts, the rest are looked at just once, since that is most of the cost.
        """
        if grads is None and (only is not None or self._expects_few):
            few = [param for param in params if param.grad is not None] if only is None else only
            if (positions := self.roster.positions_of(few, params)) is not None:
                grads = [None] * len(params)
                for position in positions:
                    grads[position] = params[position].grad
                return grads, positions
        if not all(map(is_, params, self.roster.params)):
            return None
        if only is not None:
            counted = {*map(id, only)}
            return [param.grad if id(param) in counted else None for param in params], None
        return [param.grad for param in params] if grads is None else grads, None

    def ready(
        self, state: State, grads: list[Any], positions: list[int] | None, readings: list[Reading], with_idle: bool
    ) -> Ready:
        if positions is None:
            plan = self.for_everyone if grads and grads[-1] is not None else None
            if plan and (staged := plan.stage(state, grads, readings)) is not None:
                return plan, staged
            positions = [position for position, grad in enumerate(grads) if grad is not None]
        is_partial = len(positions) < len(grads)
        with_idle = with_idle and self.has_idle_work and is_partial
        self._expects_few = 4 * len(positions) < len(grads) and not self.has_idle_work
        key = (*positions, bytes(map(_is_trained, self.roster.params)) if with_idle else None)
        if (plan := self._plans.get(key)) and (staged := plan.stage(state, grads, readings)) is not None:
            return plan, staged

        if with_idle:
            positions = [
                at for at, grad in enumerate(grads) if grad is not None or self.roster.has_idle_work(at, state)
            ]
        if positions and is_capturing(self.roster.params[positions[0]].device):
            raise RuntimeError("a step cannot be captured before an ordinary one with the same tensors and options")
        # A set of gradients gets a plan of its own when it comes again. Most sets of experts never do.
        is_passing = is_partial and plan is None and hash(key) not in self._met_once
        if len(self._met_once) > 16 * _MOST_PLANS:
            self._met_once.clear()
        self._met_once.add(hash(key))
        if is_passing and (ready := self._moved(positions, state, grads, readings)):
            return ready

        plan = self._new(positions, state, grads)
        if (staged := plan.stage(state, grads, readings)) is None:
            raise RuntimeError("parameters or their state changed while a step was being planned")
        if len(self._met_once) == 1:
            _forget_averages(self.roster, state)
        if is_passing and plan.is_movable and plan.gpu is None:
            _remember(self._movable, self._likeness(positions, [*map(self.roster.members.get, positions)]), plan)
        else:
            _remember(self._plans, key, plan)
            self.for_everyone = self.for_everyone if is_partial else plan
        return plan, staged

    def _new(self, positions: list[int], state: State, grads: list[Any]) -> Plan:
        entries = self.roster.entries(positions, state, grads)
        compact = [entry.member.form.sparse and entry.member.form.sparse.compact for entry in entries]
        if any(compact) and any(compress(obstacles(entries), compact)):  # only the kernel reads a compact moment
            self.roster.may_compact = False
        else:
            with suppress(KernelsFailed):
                return Plan(calls_for(entries, self.roster.is_gated, self._workspace), positions, self._holders)
        self.roster.forget()
        return self._new(positions, state, grads)

    def _likeness(self, positions: list[int], members: list[Any]) -> Any:
        return *map(_form_of, members), *map(self.roster.groups.__getitem__, positions)

    def _moved(self, positions: list[int], state: State, grads: list[Any], readings: list[Reading]) -> Ready | None:
        roster = self.roster
        unknown = [position for position in positions if position not in roster.members]
        if not self._movable or (unknown and not roster.admit(unknown, state, grads)):
            return None
        members = [*map(roster.members.__getitem__, positions)]
        if not (plan := self._movable.pop(likeness := self._likeness(positions, members), None)):
            return None
        plan.move_to(members, [*map(roster.params.__getitem__, positions)], positions)
        self._movable[likeness] = plan
        staged = plan.stage(state, grads, readings) if _are_apart(members) else None
        return None if staged is None else (plan, staged)


def _remember(plans: dict[Any, Plan], key: Any, plan: Plan) -> None:
    if len(plans) >= _MOST_PLANS:
        del plans[next(iter(plans))]
    plans[key] = plan


def _are_apart(members: list[Member]) -> bool:
    starts = [*chain.from_iterable([member.addresses for member in members])]
    ends = sorted(chain.from_iterable([map(add, member.addresses, member.form.spans) for member in members]))
    return all(map(le, ends, sorted(starts)[1:]))


def _forget_averages(roster: Roster, state: State) -> None:
    """An average that has missed a step is not one any more."""
    if not any(AVERAGE[0] in held for held in state.values() if isinstance(held, dict)):
        return
    for position, param in enumerate(roster.params):
        if not roster.recipe(position).buffers.averaged and AVERAGE[0] in (held := state.get(param, {})):
            install(state, param, {name: value for name, value in held.items() if name not in AVERAGE})
