"""Makes plans. It checks every parameter before it creates any state, and remembers those that it has seen."""

from collections import Counter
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
from .recipe import Recipe
from .routing import KernelsFailed, calls_for
from .sharding import holders_of_all, placed_like
from .state import Held, State, conformed, follow_layout, install, upgraded
from .views import is_plain_memory, local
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
        self.has_idle_work = any(recipe.idle for recipe in roster.recipes)

    def plan(self, state: State, grads: list[Any], present: bytes, with_idle: bool) -> Plan:
        positions = [*compress(range(len(grads)), present)]
        if with_idle:
            positions = [place for place in range(len(grads)) if present[place] or self._has_idle_work(place, state)]
        params = [self.roster.params[position] for position in positions]
        if params and is_capturing(params[0].device):
            raise RuntimeError("a step cannot be captured before an ordinary one with the same tensors and options")
        try:
            calls = calls_for(self._entries(positions, state, grads), self.roster.is_gated, self._workspace)
        except KernelsFailed:
            self._members = {}
            return self.plan(state, grads, present, with_idle)
        return Plan(calls, self._holders)

    def _recipe(self, position: int) -> Recipe:
        return self.roster.recipes[self.roster.groups[position]]

    def _has_idle_work(self, position: int, state: State) -> bool:
        param, recipe = self.roster.params[position], self._recipe(position)
        return recipe.idle is not None and not is_lazy(param) and recipe.idle.applies(param, state.get(param, {}))

    def _entries(self, positions: list[int], state: State, all_grads: list[Any]) -> list[Entry]:
        params = self.roster.params
        grads = {position: placed_like(all_grads[position], params[position]) for position in positions}
        changed = []
        for position, grad in grads.items():
            member = self._members.get((position, grad is None))
            if member is None or not member.matches(params[position], grad, state.get(params[position], {})):
                faults.check(
                    position, params[position], grad, upgraded(state.get(params[position], {})), self._recipe(position)
                )
                changed.append(position)
        unstarted = {position for position in changed if not state.get(params[position])}
        for position in changed:
            self._complete(position, state, grads[position] is not None)
        for position in changed:  # a parameter that is listed twice has only now reached its final state
            param, grad, recipe = params[position], grads[position], self._recipe(position)
            wanted = _wanted(param, state.get(param, {}), recipe, grad is not None)
            self._members[position, grad is None] = member_of(param, grad, state.get(param, {}), recipe, wanted)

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

    def _complete(self, position: int, state: State, has_grad: bool) -> None:
        param, recipe = self.roster.params[position], self._recipe(position)
        before = state.get(param, {})
        wanted = _wanted(param, before, recipe, has_grad)
        held: Held = conformed(
            param, upgraded(before), recipe, wanted, counter_device(param, recipe, self.roster.is_gated)
        )
        for name, operand in wanted.items():
            if operand.scope == Scope.ELEMENT and held[name] is before.get(name):
                if is_plain_memory(param) and is_plain_memory(held[name]) and not recipe.differentiable:
                    follow_layout(param, held[name])
            if scale_name(name) in wanted:
                blocks.seal(held[name], held[scale_name(name)])
        install(state, param, held)


def _wanted(param: Tensor, held: Held, recipe: Recipe, has_grad: bool) -> dict[str, Operand]:
    wanted, buffers = recipe.state_of(param, has_grad), recipe.buffers
    if has_grad and buffers.counting is Counting.UNTIL_BEGUN and "step" not in wanted:
        if all(held.get(name) is None for name in buffers.moments) or held.get("step") == 0:
            return {"step": Operand("step", "float32", Scope.SCALAR), **wanted}
    return wanted
