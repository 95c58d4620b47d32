"""Tries each GPU kernel on made-up tensors against the plain path, before it touches a user's weights.

Triton compiles anew for every GPU, driver and release of its own, and needs a C compiler on the machine.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.graph import GRAD_FACTOR, Graph
from nesterov.kernels.nodes import BLOCK, Operand, Scope
from nesterov.kernels.plain import PlainBatch
from nesterov.kernels.table import CHUNK, settings_of

from .backends import Backend

_MARGIN = 16  # elements on either side, which must not change
# Whole tiles and a tail; a tensor that is misaligned; one whose gradient alone is.
_LENGTHS, _MISALIGNMENTS, _GRAD_MISALIGNMENTS = (CHUNK + CHUNK // 2 + 77, 300, CHUNK // 4), (0, 1, 0), (0, 1, 1)
_TIPPED_ELEMENTS = 3


@cache
@torch.inference_mode(False)
@torch.no_grad()
def check(backend: Backend, graph: Graph, signed_state: frozenset[str], device: torch.device) -> None:
    """Raise if the kernels are missing or wrong."""
    generator, signed = torch.Generator().manual_seed(0), {"weight", "grad", *signed_state}
    batch = backend.batch(graph, _LENGTHS, [0] * len(_LENGTHS))
    given = [operand for operand in graph.operands if operand not in batch.scratch]
    expected = {
        o: [_memory(o, n, o.name in signed, generator) for n in _LENGTHS] for o in given if o.scope > Scope.NUMBER
    }
    actual = {operand: [memory.to(device, copy=True) for memory in each] for operand, each in expected.items()}

    inputs: dict[str, Any] = {o.name: _views(o, expected[o]) if o in expected else _number(o) for o in given}
    batch.table.write_settings(*map(_number, settings_of(graph.operands)))
    for operand in given:
        if operand.scope > Scope.NUMBER:
            batch.table[operand.name] = [view.data_ptr() for view in _views(operand, actual[operand])]
        elif operand.scope == Scope.NUMBER:
            batch.table[operand.name] = [_number(operand)] * len(_LENGTHS)
    if GRAD_FACTOR in batch.scratch:
        batch.scratch[GRAD_FACTOR][:] = inputs[GRAD_FACTOR.name] = 0.75

    plain = PlainBatch(_LENGTHS, [(0,)] * len(_LENGTHS), torch.device("cpu"))
    for one_pass in graph.all_passes:
        for each, ours, theirs in zip(
            one_pass.reductions, batch.run(one_pass), plain.run(one_pass, inputs), strict=True
        ):
            inputs[each.total.name] = ours.cpu()  # a sum that cancels would otherwise part the later passes
            if not torch.allclose(
                ours.cpu(), theirs, rtol=1e-2, atol=1.0 if each.op == "sum" else 1e-3, equal_nan=True
            ):
                raise RuntimeError(_report(each.op, device))
    for operand, memories in expected.items():
        if not all(map(_agree, actual[operand], memories)):
            raise RuntimeError(_report(operand.name, device))


def _report(name: str, device: torch.device) -> str:
    return f"a kernel's {name} differs from the plain path's on {device}. Please report this"


def _number(operand: Operand) -> float:
    return 3.0 if operand.name in ("step", "ordinal") else 0.3 + len(operand.name) % 20 / 50


def _count(operand: Operand, length: int) -> int:
    return -(-length // {Scope.SCALAR: length, Scope.BLOCK: BLOCK, Scope.ELEMENT: 1}[operand.scope])


def _memory(operand: Operand, length: int, signed: bool, generator: torch.Generator) -> Tensor:
    uniform, other = torch.rand(2, _count(operand, length) + 2 * _MARGIN, generator=generator, device="cpu")
    if operand.scope == Scope.SCALAR:
        values = torch.full_like(uniform, _number(operand))
    elif "int" in operand.dtype:
        values = (uniform * 256).int()
    elif operand.scope == Scope.BLOCK:
        values = (uniform + 1) / 2**17
    else:
        values = (uniform - 0.5 if operand.name == "grad" else uniform + 1) * (1 - 2 * (signed & (other < 0.5)))
    return values.to(getattr(torch, operand.dtype))


def _views(operand: Operand, memories: list[Tensor]) -> list[Tensor]:
    placed = zip(memories, _LENGTHS, _GRAD_MISALIGNMENTS if operand.name == "grad" else _MISALIGNMENTS, strict=True)
    return [memory[_MARGIN + shift :][: _count(operand, length)] for memory, length, shift in placed]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Arithmetic may differ in the last bit, which now and then tips a rounding or a comparison the other way."""
    actual = actual.cpu()
    if not torch.equal(*(torch.cat([x[:_MARGIN], x[1 - _MARGIN :]]) for x in (actual, expected))):
        return False
    if not expected.is_floating_point():
        return bool((actual != expected).float().mean() < 0.1)
    tolerance, typical = 2**-6 if expected.element_size() == 2 else 1e-4, expected.abs().nanmedian().item()
    is_close = torch.isclose(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    return bool((~is_close).sum() <= (_TIPPED_ELEMENTS if len(expected) > _LENGTHS[1] else 0))
