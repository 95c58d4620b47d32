"""Compiles a pass for this processor. That takes a few tens of milliseconds, so there is no disk cache."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from llvmlite import ir

from ..graph import Pass
from ..nodes import Operand
from .elementary import lowered
from .loops import Loops
from .scattered import ScatteredLoops

_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_ELF_64, _ELF_SYMBOL_TABLE = b"\x7fELF\x02\x01", 2  # LLVM's JIT uses ELF on Windows too
_MACH_O_64, _MACH_O_SYMBOL_TABLE, _MACH_O_UNDEFINED = b"\xcf\xfa\xed\xfe", 2, 1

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


def optimized(
    operands: tuple[Operand, ...], one_pass: Pass, processor: Processor, carried: tuple[Operand, ...] = ()
) -> tuple[Any, Any, int]:
    """LLVM's module, the target machine, and the length of a row of coefficients."""
    binding, source = _llvm(), ir.Module("nesterov")
    source.triple = processor.triple
    emitting = source, operands, one_pass.rewritten(lowered)
    loops = ScatteredLoops(*emitting, carried) if carried else Loops(*emitting)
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
    return module, machine, loops.row_length


def imported_symbols(code: bytes) -> list[str]:
    """The functions that an object file calls and does not define. LLVM adds some, so the IR cannot tell."""
    if code.startswith(_ELF_64):
        starts = _elf_imports(code)
    elif code.startswith(_MACH_O_64):
        starts = _mach_o_imports(code)
    else:
        raise RuntimeError("LLVM's code for this system is neither 64-bit ELF nor Mach-O")
    return [code[start : code.index(0, start)].decode() for start in starts]


def _elf_imports(code: bytes) -> Iterator[int]:
    """Where each name starts."""
    headers_at, count = struct.unpack_from("<40xQ12xH", code)
    sections = [*struct.iter_unpack("<4xI16xQQI20x", code[headers_at : headers_at + 64 * count])]
    for kind, start, size, names_section in sections:
        if kind == _ELF_SYMBOL_TABLE:
            _, names_at, _, _ = sections[names_section]
            symbols = struct.iter_unpack("<I2xH16x", code[start : start + size])
            yield from (names_at + name for name, section in symbols if name and not section)


def _mach_o_imports(code: bytes) -> Iterator[int]:
    """Where each name starts, past the underscore that Mach-O puts before it."""
    count, command_at = struct.unpack_from("<16xI", code)[0], 32
    for _ in range(count):
        command, size = struct.unpack_from("<II", code, command_at)
        if command == _MACH_O_SYMBOL_TABLE:
            start, length, names_at = struct.unpack_from("<8xIII", code, command_at)
            symbols = struct.iter_unpack("<IB11x", code[start : start + 16 * length])
            yield from (names_at + name + 1 for name, kind in symbols if kind == _MACH_O_UNDEFINED)
        command_at += size


def _resolve(symbols: list[str]) -> None:
    """LLVM says nothing of a function that it cannot find, and the kernel then jumps to address zero."""
    binding = _llvm()
    if os.name == "nt":  # LLVM would take the first DLL that has the name, which can be the legacy msvcrt.dll
        runtime = ctypes.CDLL("ucrtbase")
        for name in (name for name in symbols if hasattr(runtime, name)):
            binding.add_symbol(name, ctypes.cast(runtime[name], ctypes.c_void_p).value)
    if missing := [name for name in symbols if not binding.address_of_symbol(name)]:
        raise RuntimeError(f"a kernel calls {', '.join(missing)}, which this process does not have")


@cache
def compiled(operands: tuple[Operand, ...], one_pass: Pass, carried: tuple[Operand, ...] = ()) -> Kernel:
    """With `carried` operands, the kernel covers scattered pieces of one tensor."""
    with _compiling:
        module, machine, row_length = optimized(operands, one_pass, this_processor(), carried)
        binding = _llvm()
        binding.check_jit_execution()  # a system that forbids new machine code raises here, and does not crash later
        code = machine.emit_object(module)
        # The engine comes first, as LLVM does not search the process for symbols until there is one.
        engine = binding.create_mcjit_compiler(binding.parse_assembly(f'target triple = "{module.triple}"'), machine)
        _resolve(imported_symbols(code))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        prepare, work, run = (_EntryPoint(engine.get_function_address(name)) for name in ("prepare", "work", "run"))
        return Kernel(prepare, work, run, row_length, engine)
