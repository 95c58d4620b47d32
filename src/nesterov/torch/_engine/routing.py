"""Divides entries into calls: on a kernel wherever raw addresses can reach them, and otherwise on the plain path."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov import _fallbacks
from nesterov.kernels.batch import overlapping
from nesterov.kernels.graph import GAIN, GRAD_FACTOR, WORKSPACE, Graph, graph_of
from nesterov.kernels.namespace import SIZE
from nesterov.kernels.nodes import Operand, Scope

from . import backends, first_use
from .calls import Call, Entry, Stack
from .kernel_call import KernelCall
from .member import address_if_any, form_of
from .plain_call import PlainCall
from .recipe import Recipe
from .sharding import placed_like, sharding_of
from .sparse.calls import operands_beside
from .sparse.compact import store_of
from .sparse.kernel_call import SparseKernelCall
from .sparse.plain_call import SparsePlainCall
from .state import State, upgraded
from .views import dtype_name, local
from .workspace import Transform, Workspace, slots_of, transform_for

OVERLAP = "memory shared with another tensor of the optimizer"


class KernelsFailed(Exception):
    """A back end has been given up, so members must be looked at again."""


def obstacles(entries: Sequence[Entry]) -> list[str | None]:
    """For each entry, why it must take the plain path, or None."""
    extents = [
        (place, start, start + span, number < len(entry.member.addresses))
        for place, entry in enumerate(entries)
        for number, (start, span) in enumerate(
            zip(map(address_if_any, entry.tensors), entry.member.form.spans, strict=True)
        )
        if span
    ]
    owners, starts, ends, written = zip(*extents, strict=True) if extents else ((),) * 4
    contested = {owners[extent] for extent in overlapping(starts, ends, written)}
    return [OVERLAP if place in contested else entry.member.form.obstacle for place, entry in enumerate(entries)]


def paths(listed: Sequence[tuple[Tensor, Recipe]], state: State) -> dict[Tensor, str]:
    """The name of each parameter's back end, or "plain: " and the reason. This creates no state."""
    entries = []
    for position, (param, recipe) in enumerate(listed):
        held = {name: value for name, value in upgraded(state.get(param, {})).items() if not store_of(value)}
        found = torch.empty(0, device=param.device) if is_lazy(param) else param, placed_like(param.grad, param), held
        form = form_of(*found, recipe, recipe.state_of(param))
        entries.append(Entry(form.located(*found), param, position, 0, form.tensors(*found)))
    return {
        entry.param: f"plain: {obstacle}" if obstacle or not backend else backend.name
        for entry, obstacle in zip(entries, obstacles(entries), strict=True)
        for backend in [backends.backend_for(entry.param.device)]
    }


class _Share(NamedTuple):
    """The entries of one call."""

    entries: list[Entry]
    transform: Transform | None
    obstacle: str | None

    def stack_size(self) -> int:
        return len(self.entries) * self.entries[0].member.form.length

    def stack(self, workspace: Workspace) -> Stack | None:
        if self.transform is None:
            return None
        count, param = len(self.entries), self.entries[0].param
        shape = count, *local(param).permute(self.transform.order).shape
        stack = workspace.stack(shape, param.device, self.transform.dtype(count))
        return Stack(self.transform, stack, slots_of(stack, self.transform.order))


def calls_for(entries: Sequence[Entry], is_gated: bool, workspace: Workspace) -> list[Call]:
    """Every process of a sharded model gets calls that communicate in the same order."""
    shares = [*_divided(entries)]
    stacks = {id(share): share.stack(workspace) for share in sorted(shares, key=_Share.stack_size, reverse=True)}
    return [_call(share.entries, stacks[id(share)], share.obstacle, is_gated) for share in shares]


def _divided(entries: Sequence[Entry]) -> Iterator[_Share]:
    alike: dict[Any, list[tuple[Entry, str | None]]] = defaultdict(list)
    for entry, obstacle in zip(entries, obstacles(entries), strict=True):
        form, param, sharding = entry.member.form, entry.param, sharding_of(entry.param)
        needs, transform = form.recipe.outline, None
        if needs.applies and form.has_grad:
            transform = transform_for(form.recipe.functions[needs.applies], param)
            if transform.order != form.order:
                obstacle = obstacle or "the function of the whole tensor needs another layout"
        if obstacle == OVERLAP or not form.is_plain_memory or form.sparse:
            company: Any = "alone", entry.position
        elif obstacle or (sharding and not needs.is_elementwise):  # here, another process may see no obstacle
            company = "group", entry.group
        else:
            company = None
        alike[transform, form.recipe, form.operands, param.device, sharding, company].append((entry, obstacle))
    for (transform, *_), pairs in alike.items():
        size = transform.capacity if transform else len(pairs)
        for start in range(0, len(pairs), size):
            members, reasons = zip(*pairs[start : start + size], strict=True)
            yield _Share([*members], transform, next(filter(None, reasons), None))


def _call(entries: list[Entry], stack: Stack | None, obstacle: str | None, is_gated: bool) -> Call:
    form, device = entries[0].member.form, entries[0].param.device
    operands = (*form.operands, *operands_beside(form)) if form.sparse else form.operands
    graph = _graph(form.recipe, operands, stack and dtype_name(stack.tensor.dtype), is_gated)
    if obstacle or (backend := backends.backend_for(device)) is None:
        if form.sparse:
            return SparsePlainCall(entries[0], graph, obstacle == OVERLAP)
        return PlainCall(entries, graph, stack, obstacle == OVERLAP)
    try:
        if form.sparse:
            return SparseKernelCall(entries[0], graph)
        if backend.checks_first_use:
            moments = form.recipe.buffers.moments
            first_use.check(backend, graph, frozenset(name for name in moments if moments[name].signed), device)
        return KernelCall(entries, graph, stack, backend)
    except MemoryError:
        raise
    except Exception as error:  # a compiler is missing, or fails in one of a toolchain's many ways
        if "out of memory" in str(error):
            raise
        _fallbacks.give_up(backend.title, error)
        raise KernelsFailed from error


def _graph(recipe: Recipe, in_memory: tuple[Operand, ...], workspace_dtype: str | None, is_gated: bool) -> Graph:
    has_grad = in_memory[-1].name == "grad"
    settings = [o._replace(scope=Scope.SCALAR) if o.name in recipe.tensor_settings else o for o in recipe.settings()]
    numbers = [Operand("ordinal", "float64", Scope.NUMBER), SIZE, *recipe.outline.calls]
    workspace = [Operand(WORKSPACE, workspace_dtype, Scope.ELEMENT), GAIN] if workspace_dtype else []
    program = recipe.idle.program if recipe.idle and not has_grad else recipe.program
    return graph_of(program, (*in_memory, *settings, *numbers, *workspace, *[GRAD_FACTOR] * is_gated))
