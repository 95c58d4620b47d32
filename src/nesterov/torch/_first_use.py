"""Tries each GPU kernel on made-up tensors against the plain path, before it touches a user's weights.

Triton compiles anew for every GPU, driver and release of its own, and needs a C compiler on the machine.
"""

from functools import cache

import torch
from torch import Tensor

from nesterov.kernels import plain
from nesterov.kernels.graph import BLOCK, Operand, Program, Scope, trace
from nesterov.kernels.table import CHUNK

from . import _backends

_MARGIN = 16  # elements on either side, which must not change
_SAMPLES = ((CHUNK + CHUNK // 2 + 77, 0), (300, 1))  # (size, misalignment): whole tiles and a tail, and neither


def passes(program: Program, operands: tuple[Operand, ...], device: torch.device) -> bool:
    """False means that the device has no back end any more."""
    backend = _backends.backend_for(device)
    if backend and backend.checks_first_use and (fault := _fault(backend, program, operands, device)):
        _backends.give_up(backend, fault)
    return _backends.backend_for(device) is not None


@cache
@torch.no_grad()
def _fault(
    backend: _backends.Backend, program: Program, operands: tuple[Operand, ...], device: torch.device
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    numbers = {operand.name: _number(operand) for operand in operands if operand.scope == Scope.NUMBER}
    stored = [operand for operand in operands if operand.scope != Scope.NUMBER]
    expected = [{operand: _memory(operand, size, generator) for operand in stored} for size, _ in _SAMPLES]
    actual = [{operand: memory.to(device, copy=True) for operand, memory in sample.items()} for sample in expected]
    try:
        batch = backend.batch(trace(program, operands), [size for size, _ in _SAMPLES])
        for name, number in numbers.items():
            batch.table[name] = number
        for operand in stored:
            placed = [_view(operand, s[operand], *sample) for s, sample in zip(actual, _SAMPLES, strict=True)]
            batch.table[operand.name] = [view.data_ptr() for view in placed]
        batch.run()
    except Exception as error:  # Triton is missing, or fails in one of a toolchain's many ways
        return f"{type(error).__name__}: {error}"

    for ours, reference, sample in zip(actual, expected, _SAMPLES, strict=True):
        views = {operand.name: _view(operand, memory, *sample) for operand, memory in reference.items()}
        if "sum" in views:
            squares = program(plain.TorchOps, {**numbers, **views})["sum"]
            views["sum"].copy_(torch.stack([chunk.sum() for chunk in squares.split(CHUNK)]))
        else:
            plain.run(program, views, numbers)
        for operand in stored:
            if not _agree(ours[operand].cpu(), reference[operand]):
                return f"a kernel's {operand.name} differs from the plain path's on {device}. Please report this"
    return None


def _number(operand: Operand) -> float:
    return 3.0 if operand.name in ("step", "ordinal") else 0.3 + len(operand.name) / 50


def _count(operand: Operand, size: int) -> int:
    return -(-size // {Scope.SCALAR: size, Scope.BLOCK: BLOCK, Scope.ELEMENT: 1, Scope.CHUNK: CHUNK}[operand.scope])


def _memory(operand: Operand, size: int, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(_count(operand, size) + 2 * _MARGIN, generator=generator, device="cpu")
    if operand.scope == Scope.SCALAR:
        values = torch.full_like(uniform, _number(operand))
    elif "int" in operand.dtype:
        values = (uniform * 256).int()
    else:
        values = (uniform - 0.5 if operand.name == "grad" else uniform + 1) / (
            2**17 if operand.scope == Scope.BLOCK else 1
        )
    return values.to(getattr(torch, operand.dtype))


def _view(operand: Operand, memory: Tensor, size: int, misalignment: int) -> Tensor:
    view = memory[_MARGIN + misalignment :][: _count(operand, size)]
    return view[0] if operand.scope == Scope.SCALAR else view


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Arithmetic may differ in the last bit, which now and then tips a rounding the other way."""
    if not expected.is_floating_point():
        return bool((actual != expected).float().mean() < 0.1)
    tolerance = 2**-6 if expected.element_size() == 2 else 1e-4
    return torch.allclose(actual, expected, rtol=tolerance, atol=1e-5 * expected.abs().max().item())
