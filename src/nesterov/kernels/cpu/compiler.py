"""Compiles a pass for this processor. That takes a few tens of milliseconds, so there is no disk cache."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from llvmlite import ir

from ..graph import Pass
from ..nodes import Operand
from .loops import Loops
from .scattered import Carried, ScatteredLoops
from .symbols import imported_symbols

_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# A fork waits for a compilation to end, or its child would inherit LLVM halfway through one.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Kernel(NamedTuple):
    prepare: Callable[[int], None]
    work: Callable[[int], None]
    run: Callable[[int], None]
    row_length: int
    engine: Any  # owns the machine code


class Processor(NamedTuple):
    triple: str
    name: str
    features: str


def _llvm() -> Any:
    """Loaded on first use, so that a system which cannot load it still has the plain path."""
    return import_module("llvmlite.binding")


@cache
def this_processor() -> Processor:
    with _compiling:
        binding = _llvm()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot ask on every system, and then goes by the name
            features = ""
        return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def supports_float16() -> bool:
    """Without F16C, x86 code would call conversion routines that the process may not have."""
    try:
        triple, _, features = this_processor()
    except (OSError, ImportError):
        return False
    return not triple.startswith("x86") or "+f16c" in features


def new_module(processor: Processor) -> Any:
    module = ir.Module("nesterov")
    module.triple = processor.triple
    return module


def optimized(source: Any, processor: Processor) -> tuple[Any, Any]:
    """LLVM's module and the target machine."""
    binding = _llvm()
    machine = binding.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=3, codemodel="jitdefault", jit=True,
        reloc="static" if processor.triple.startswith("x86") else "default",
    )  # fmt: skip
    module = binding.parse_assembly(str(source))
    module.data_layout = str(machine.target_data)
    module.verify()
    # The code is in vectors already.
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


def _resolve(symbols: list[str]) -> None:
    """LLVM says nothing of a function that it cannot find, and the kernel then jumps to address zero."""
    binding = _llvm()
    if os.name == "nt":  # LLVM would take the first DLL that has the name, which can be the legacy msvcrt.dll
        runtime = ctypes.CDLL("ucrtbase")
        for name in (name for name in symbols if hasattr(runtime, name)):
            binding.add_symbol(name, ctypes.cast(runtime[name], ctypes.c_void_p).value)
    if missing := [name for name in symbols if not binding.address_of_symbol(name)]:
        raise RuntimeError(f"a kernel calls {', '.join(missing)}, which this process does not have")


def entry_points(source: Any, names: Sequence[str]) -> tuple[list[Any], Any]:
    """These functions of a module, and the engine that owns their machine code."""
    with _compiling:
        return _linked(source, names)  # freeing what it leaves takes LLVM's own lock, which no fork may inherit


def _linked(source: Any, names: Sequence[str]) -> tuple[list[Any], Any]:
    module, machine = optimized(source, this_processor())
    binding = _llvm()
    binding.check_jit_execution()  # a system that forbids new machine code raises here, and does not crash later
    code = machine.emit_object(module)
    # The engine comes first, as LLVM does not search the process for symbols until there is one.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(f'target triple = "{module.triple}"'), machine)
    _resolve(imported_symbols(code))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return [_EntryPoint(engine.get_function_address(name)) for name in names], engine


@cache
def compiled(operands: tuple[Operand, ...], one_pass: Pass, carried: Carried = ()) -> Kernel:
    """With `carried` operands, the kernel covers scattered pieces of one tensor."""
    source, kind = new_module(this_processor()), partial(ScatteredLoops, carried=carried) if carried else Loops
    loops = kind(source, operands, one_pass)
    (prepare, work, run), engine = entry_points(source, ["prepare", "work", "run"])
    return Kernel(prepare, work, run, loops.row_length, engine)
