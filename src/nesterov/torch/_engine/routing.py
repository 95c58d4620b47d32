"""Divides entries into calls: on a kernel wherever raw addresses can reach them, and otherwise on the plain path."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov import _fallbacks
from nesterov.kernels.batch import overlapping
from nesterov.kernels.graph import GAIN, GRAD_FACTOR, WORKSPACE, Graph, graph_of
from nesterov.kernels.namespace import SIZE
from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.tracing import outline

from . import backends, first_use
from .calls import Call, Entry, Stack
from .kernel_call import KernelCall
from .member import member_of
from .plain_call import PlainCall
from .recipe import Recipe
from .sharding import placed_like
from .sparse import calls as sparse
from .sparse.compact import store_of
from .state import State, upgraded
from .views import dtype_name, is_sharded, local
from .workspace import Transform, Workspace, slots_of, transform_for

OVERLAP = "memory shared with another tensor of the optimizer"


class KernelsFailed(Exception):
    """A back end has been given up, so members must be looked at again."""


def obstacles(entries: Sequence[Entry]) -> list[str | None]:
    """For each entry, why it must take the plain path, or None."""
    owners, starts, ends, written = [], [], [], []
    for place, entry in enumerate(entries):
        member = entry.member
        addresses = member.addresses + ([entry.tensors[-1].data_ptr()] if member.has_grad and member.spans[-1] else [])
        for number, (start, span) in enumerate(zip(addresses, member.spans, strict=False)):
            if span:
                owners.append(place), starts.append(start), ends.append(start + span)  # type: ignore[func-returns-value]
                written.append(number < len(member.addresses))
    contested = {owners[extent] for extent in overlapping(starts, ends, written)} if owners else ()
    return [OVERLAP if place in contested else entry.member.obstacle for place, entry in enumerate(entries)]


def paths(listed: Sequence[tuple[Tensor, Recipe]], state: State) -> dict[Tensor, str]:
    """The name of each parameter's back end, or "plain: " and the reason. This creates no state."""
    entries = []
    for position, (param, recipe) in enumerate(listed):
        held, shown = upgraded(state.get(param, {})), torch.empty(0, device=param.device) if is_lazy(param) else param
        grad = placed_like(param.grad, param)
        held = {name: value for name, value in held.items() if not store_of(value)}
        member = member_of(shown, grad, held, recipe, recipe.state_of(param))
        entries.append(Entry(member, param, position, 0, [local(grad)]))
    return {
        entry.param: f"plain: {obstacle}" if obstacle or not backend else backend.name
        for entry, obstacle in zip(entries, obstacles(entries), strict=True)
        for backend in [backends.backend_for(entry.param.device)]
    }


def calls_for(entries: Sequence[Entry], is_gated: bool, workspace: Workspace) -> list[Call]:
    """Every process of a sharded model gets calls that communicate in the same order."""
    divided = [*_divided(entries)]
    stacks: dict[int, Stack] = {}
    for place in sorted(
        range(len(divided)), key=lambda place: -len(divided[place][0]) * divided[place][0][0].member.length
    ):
        members, transform, _ = divided[place]
        if transform:
            shape = local(members[0].param).permute(transform.order).shape
            stack = workspace.stack((len(members), *shape), members[0].param.device, transform.dtype(len(members)))
            stacks[place] = Stack(transform, stack, slots_of(stack, transform.order))
    return [_call(members, stacks.get(place), why, is_gated) for place, (members, _, why) in enumerate(divided)]


def _divided(entries: Sequence[Entry]) -> Iterator[tuple[list[Entry], Transform | None, str | None]]:
    alike: dict[Any, list[tuple[Entry, str | None]]] = defaultdict(list)
    for entry, obstacle in zip(entries, obstacles(entries), strict=True):
        member, param = entry.member, entry.param
        needs, transform = outline(member.recipe.formula), None
        if needs.applies and member.has_grad:
            transform = transform_for(member.recipe.functions[needs.applies], param)
            if transform.order != member.order:
                obstacle = obstacle or "the function of the whole tensor needs another layout"
        sharding = (param.device_mesh, param.placements) if is_sharded(param) else None
        if obstacle == OVERLAP or not member.is_plain_memory or member.sparse_form:
            company: Any = "alone", entry.position
        elif obstacle or (sharding and not needs.is_elementwise):  # here, another process may see no obstacle
            company = "group", entry.group
        else:
            company = None
        alike[transform, member.recipe, member.operands, param.device, sharding, company].append((entry, obstacle))
    for (transform, *_), pairs in alike.items():
        size = transform.capacity if transform else len(pairs)
        for start in range(0, len(pairs), size):
            members, reasons = zip(*pairs[start : start + size], strict=True)
            yield [*members], transform, next(filter(None, reasons), None)


def _call(entries: list[Entry], stack: Stack | None, obstacle: str | None, is_gated: bool) -> Call:
    member, device = entries[0].member, entries[0].param.device
    operands = (*member.operands, *sparse.operands_beside(member)) if member.sparse_form else member.operands
    graph = _graph(member.recipe, operands, stack and dtype_name(stack.tensor.dtype), is_gated)
    if obstacle or (backend := backends.backend_for(device)) is None:
        if member.sparse_form:
            return sparse.SparsePlainCall(entries[0], graph, obstacle == OVERLAP)
        return PlainCall(entries, graph, stack, obstacle == OVERLAP)
    try:
        if member.sparse_form:
            return sparse.SparseKernelCall(entries[0], graph)
        if backend.checks_first_use:
            moments = member.recipe.buffers.moments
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
    numbers = [Operand("ordinal", "float64", Scope.NUMBER), SIZE, *outline(recipe.formula).calls]
    workspace = [Operand(WORKSPACE, workspace_dtype, Scope.ELEMENT), GAIN] if workspace_dtype else []
    program = recipe.idle.program if recipe.idle and not has_grad else recipe.program
    return graph_of(program, (*in_memory, *settings, *numbers, *workspace, *[GRAD_FACTOR] * is_gated))
