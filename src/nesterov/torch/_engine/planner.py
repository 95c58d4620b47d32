"""Makes plans. It checks every parameter before it creates any state, and remembers those that it has seen."""

from collections import Counter
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov.kernels.buffers import Counting
from nesterov.kernels.gpu import is_capturing
from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.storage import scale_name

from . import blocks, faults
from .calls import Entry
from .member import Member, counter_device, member_of
from .plan import Plan
from .recipe import Recipe, Sparse
from .routing import KernelsFailed, calls_for, obstacles
from .sharding import holders_of_all, placed_like
from .sparse.compact import store_of
from .state import Held, State, conformed, follow_layout, install, upgraded
from .views import dtype_name, is_plain_memory, local
from .workspace import Workspace


class Roster(NamedTuple):
    """An optimizer's parameters in order, and what their groups ask for."""

    params: list[Tensor]
    groups: list[int]
    recipes: list[Recipe]  # of each group
    is_gated: bool
    is_clipped: bool


class Planner:
    def __init__(self, roster: Roster) -> None:
        self.roster, self._workspace = roster, Workspace()
        self._members: dict[tuple[int, bool], Member] = {}
        self._holders = holders_of_all(roster.params) if roster.is_clipped else None
        self._may_compact = True
        self.has_idle_work = any(recipe.idle for recipe in roster.recipes)

    def plan(self, state: State, grads: list[Any], present: bytes, with_idle: bool) -> Plan:
        positions = [*compress(range(len(grads)), present)]
        if with_idle:
            positions = [place for place in range(len(grads)) if present[place] or self._has_idle_work(place, state)]
        params = [self.roster.params[position] for position in positions]
        if params and is_capturing(params[0].device):
            raise RuntimeError("a step cannot be captured before an ordinary one with the same tensors and options")
        entries = self._entries(positions, state, grads)
        compact = [entry.member.compact for entry in entries]
        if any(compact) and any(compress(obstacles(entries), compact)):  # only the kernel reads a compact moment
            self._may_compact = False
        else:
            with suppress(KernelsFailed):
                return Plan(calls_for(entries, self.roster.is_gated, self._workspace), self._holders)
        self._members = {}
        return self.plan(state, grads, present, with_idle)

    def _recipe(self, position: int) -> Recipe:
        return self.roster.recipes[self.roster.groups[position]]

    def _has_idle_work(self, position: int, state: State) -> bool:
        param, recipe = self.roster.params[position], self._recipe(position)
        return recipe.idle is not None and not is_lazy(param) and recipe.idle.applies(param, state.get(param, {}))

    def _entries(self, positions: list[int], state: State, all_grads: list[Any]) -> list[Entry]:
        params = self.roster.params
        grads = {position: placed_like(all_grads[position], params[position]) for position in positions}
        changed = {}
        for position, grad in grads.items():
            param, member = params[position], self._members.get((position, grad is None))
            if member is None or not member.matches(param, grad, state.get(param, {})):
                held, recipe = state.get(param, {}), self._recipe(position)
                faults.check(position, param, grad, upgraded(held), recipe)
                changed[position] = self._wanted(param, grad, held, recipe), not held
        for position, (wanted, _) in changed.items():
            self._complete(position, state, wanted)
        for position, (wanted, _) in changed.items():  # a parameter listed twice has only now reached its final state
            param, grad = params[position], grads[position]
            member = member_of(param, grad, state.get(param, {}), self._recipe(position), wanted)
            self._members[position, grad is None] = member
        unstarted = {position for position, (_, is_unstarted) in changed.items() if is_unstarted}

        entries, listings = [], Counter[int]()
        for position, grad in grads.items():
            param, member = params[position], self._members[position, grad is None]
            tensors = [param, *[state[param][name] for name in member.state_names], *[grad] * member.has_grad]
            group, repeats = self.roster.groups[position], listings[id(param)]
            entries.append(
                Entry(member, param, position, group, [*map(local, tensors)], repeats, position in unstarted)
            )
            listings[id(param)] += 1
        return entries

    def _wanted(self, param: Tensor, grad: Tensor | None, held: Held, recipe: Recipe) -> dict[str, Operand]:
        """The state that this step needs as ordinary tensors."""
        wanted, moments = recipe.state_of(param, grad is not None), recipe.buffers.moments
        if grad is None:
            return wanted
        is_first = all(held.get(name) is None for name in moments)
        if recipe.buffers.counting is Counting.UNTIL_BEGUN and (is_first or held.get("step") == 0):
            wanted = {"step": Operand("step", "float32", Scope.SCALAR), **wanted}
        if self._may_compact and grad.is_sparse and recipe.sparse is Sparse.AT_REST and grad.sparse_dim() == 1:
            arrays = [name for name, operand in wanted.items() if operand.scope > Scope.SCALAR and name != "correction"]
            if arrays == [*moments][:1] and arrays and _can_be_compact(param, held.get(arrays[0]), wanted[arrays[0]]):
                return {name: operand for name, operand in wanted.items() if name not in arrays}
        return wanted

    def _complete(self, position: int, state: State, wanted: dict[str, Operand]) -> None:
        param, recipe = self.roster.params[position], self._recipe(position)
        before, counters_on = state.get(param, {}), counter_device(param, recipe, self.roster.is_gated)
        held = conformed(param, upgraded(before), recipe, wanted, counters_on)
        for name, operand in wanted.items():
            is_kept = operand.scope == Scope.ELEMENT and held[name] is before.get(name)
            if is_kept and is_plain_memory(param) and is_plain_memory(held[name]) and not recipe.differentiable:
                follow_layout(param, held[name])
            if scale_name(name) in wanted:
                blocks.seal(held[name], held[scale_name(name)])
        install(state, param, held)


def _can_be_compact(param: Tensor, moment: Any, wanted: Operand) -> bool:
    if not param.is_cpu or param.is_complex() or not param.numel():
        return False
    return moment is None or (store_of(moment) is not None and dtype_name(moment.dtype) == wanted.dtype)
