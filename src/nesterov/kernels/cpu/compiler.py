"""Compiles a graph for this processor. That takes a few tens of milliseconds, so there is no disk cache."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from ..graph import Graph
from . import loops

_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_serial_numbers = itertools.count()


class Kernel(NamedTuple):
    prepare: Callable[[int], None]
    work: Callable[[int], None]
    library: Any  # owns the machine code


@cache
def _codegen() -> Any:
    return JITCPUCodegen("nesterov")


def supports_float16() -> bool:
    """Without F16C, x86 code would call conversion routines that the process may not have."""
    triple, _, features = _codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


def module_for(graph: Graph, triple: str) -> Any:
    module = ir.Module(f"nesterov_{next(_serial_numbers)}")
    module.triple = triple
    loops.emit(module, graph)
    return module


@cache
def compile_graph(graph: Graph) -> Kernel:
    with global_compiler_lock:
        module = module_for(graph, binding.get_process_triple())
        library = _codegen().create_library(module.name)
        library.add_ir_module(module)
        prepare, work = (library.get_pointer_to_function(f"{module.name}_{name}") for name in ("prepare", "work"))
    return Kernel(_EntryPoint(prepare), _EntryPoint(work), library)
