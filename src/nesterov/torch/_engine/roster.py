"""An optimizer's parameters in order. It checks all that a step needs before it creates any state."""

from collections import Counter
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov.kernels.buffers import Counting
from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.storage import scale_name

from . import blocks, faults
from .calls import Entry
from .member import Form, Member, counter_device, form_of, guard_of
from .recipe import Recipe, Sparse
from .sharding import placed_like
from .sparse.compact import store_of
from .state import Held, State, conformed, first_state, follow_layout, install, upgraded
from .views import dtype_name, is_backed, is_plain_memory, is_sharded

Wanted = dict[str, Operand]


class Roster:
    def __init__(self, params: list[Tensor], groups: list[int], recipes: list[Recipe], is_gated: bool) -> None:
        """`groups` has each parameter's group, and `recipes` each group's recipe."""
        self.params, self.groups, self.recipes, self.is_gated = params, groups, recipes, is_gated
        self.may_compact = True
        positions = {id(param): position for position, param in enumerate(params)}
        self._positions = positions if len(positions) == len(params) else {}
        self.forget()

    def forget(self) -> None:
        self.members: dict[int, Member] = {}
        """As each was last found, by position."""
        self._forms: dict[Any, Form] = {}
        self._usual: dict[Any, tuple[Any, Wanted, Form]] = {}  # by recipe, shape, dtype and lack of state

    def recipe(self, position: int) -> Recipe:
        return self.recipes[self.groups[position]]

    def positions_of(self, some: list[Tensor], listed: list[Tensor]) -> list[int] | None:
        """In order. None unless each of these is in the roster once, and still `listed` there."""
        positions: list[Any] = [*map(self._positions.get, map(id, some))]
        if None in positions or not all(map(is_, some, map(listed.__getitem__, positions))):
            return None
        return sorted(positions) if len(set(positions)) == len(positions) else None

    def has_idle_work(self, position: int, state: State) -> bool:
        param, idle = self.params[position], self.recipe(position).idle
        return idle is not None and not is_lazy(param) and idle.applies(param, state.get(param, {}))

    def entries(self, positions: list[int], state: State, all_grads: list[Any]) -> list[Entry]:
        params, changed = self.params, dict[int, Wanted]()
        grads = {position: placed_like(all_grads[position], params[position]) for position in positions}
        for position, grad in grads.items():
            param, member = params[position], self.members.get(position)
            if member is None or not member.is_current(param, grad, state.get(param, {})):
                held, recipe = state.get(param, {}), self.recipe(position)
                faults.check(position, param, grad, upgraded(held), recipe)
                changed[position] = self._wanted(param, grad, held, recipe)
        unstarted = {position for position in changed if not state.get(params[position])}
        for position, wanted in changed.items():
            self._complete(position, state, wanted)
        for position, wanted in changed.items():  # a parameter listed twice has only now reached its final state
            self._look_at(position, grads[position], state.get(params[position], {}), wanted, position in unstarted)

        entries, listings = [], Counter[int]()
        for position, grad in grads.items():
            param, member = params[position], self.members[position]
            tensors, repeats = member.form.tensors(param, grad, state.get(param, {})), listings[id(param)]
            entries.append(
                Entry(member, param, position, self.groups[position], tensors, repeats, position in unstarted)
            )
            listings[id(param)] += 1
        return entries

    def _look_at(self, position: int, grad: Tensor | None, held: Held, wanted: Wanted, is_new: bool) -> None:
        param, recipe = self.params[position], self.recipe(position)
        key = recipe, param.shape, param.dtype, *wanted
        known = None if is_sharded(param) else self._forms.get(key)
        if not (member := known and known.member(param, grad, held)):
            form = self._forms[key] = form_of(param, grad, held, recipe, wanted)
            member = form.located(param, grad, held)
        self.members[position], form = member, member.form
        if grad is not None and form.has_grad and not (form.obstacle or is_sharded(param)):
            self._usual[*key[:3], is_new] = guard_of([param, grad], True), wanted, form

    def admit(self, positions: list[int], state: State, grads: list[Any]) -> bool:
        """Take in parameters that are just like ones that were checked before. False means that some are not."""
        admitted = []
        for position in positions:
            param, grad, recipe = self.params[position], grads[position], self.recipe(position)
            held = state.get(param)
            if not (usual := self._usual.get((recipe, param.shape, param.dtype, not held))):
                return False
            is_like, wanted, form = usual
            if not (is_like(param, grad) and is_backed(param, form.spans[0])):
                return False
            if held and (held.keys() != wanted.keys() or not _is_whole(form, param, grad, held)):
                return False
            admitted.append((position, param, grad, held, wanted, form))
        for position, param, grad, held, wanted, form in admitted:
            if not held:
                held = first_state(param, form.recipe, wanted, param.device)
                _seal(held, form.coded)
                install(state, param, held)
            self.members[position] = form.located(param, grad, held)
        return True

    def _wanted(self, param: Tensor, grad: Tensor | None, held: Held, recipe: Recipe) -> Wanted:
        """The state that this step needs as ordinary tensors."""
        wanted, moments = recipe.state_of(param, grad is not None), recipe.buffers.moments
        if grad is None:
            return wanted
        is_first = all(held.get(name) is None for name in moments)
        if recipe.buffers.counting is Counting.UNTIL_BEGUN and (is_first or held.get("step") == 0):
            wanted = {"step": Operand("step", "float32", Scope.SCALAR), **wanted}
        if self.may_compact and grad.is_sparse and recipe.sparse is Sparse.AT_REST and grad.sparse_dim() == 1:
            arrays = [name for name, operand in wanted.items() if operand.scope > Scope.SCALAR and name != "correction"]
            if arrays and arrays == [*moments][:1] and _can_be_compact(param, held.get(arrays[0]), wanted[arrays[0]]):
                return {name: operand for name, operand in wanted.items() if name not in arrays}
        return wanted

    def _complete(self, position: int, state: State, wanted: Wanted) -> None:
        param, recipe = self.params[position], self.recipe(position)
        before = state.get(param, {})
        held = conformed(param, upgraded(before), recipe, wanted, counter_device(param, recipe, self.is_gated))
        for name, operand in wanted.items():
            is_kept = operand.scope == Scope.ELEMENT and held[name] is before.get(name)
            if is_kept and is_plain_memory(param) and is_plain_memory(held[name]) and not recipe.differentiable:
                follow_layout(param, held[name])
        _seal(held, [name for name in wanted if scale_name(name) in wanted])
        install(state, param, held)


def _is_whole(form: Form, param: Tensor, grad: Tensor, held: Held) -> bool:
    """8-bit state may have been edited, which takes the full check to see."""
    tensors = form.tensors(param, grad, held)
    return not form.coded and form.is_like(*tensors) and all(map(is_backed, tensors, form.spans))


def _seal(held: Held, coded: Any) -> None:
    for name in coded:
        blocks.seal(held[name], held[scale_name(name)])


def _can_be_compact(param: Tensor, moment: Any, wanted: Operand) -> bool:
    if not param.is_cpu or param.is_complex() or not param.numel():
        return False
    return moment is None or (store_of(moment) is not None and dtype_name(moment.dtype) == wanted.dtype)
