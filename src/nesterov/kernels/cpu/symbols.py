"""Reads from an object file which functions it needs from the process."""

import struct
from collections.abc import Iterator

_ELF_64, _ELF_SYMBOL_TABLE = b"\x7fELF\x02\x01", 2  # LLVM's JIT uses ELF on Windows too
_MACH_O_64, _MACH_O_SYMBOL_TABLE, _MACH_O_UNDEFINED = b"\xcf\xfa\xed\xfe", 2, 1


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
