"""Shorthand for writing LLVM functions that address memory by number."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

Register: TypeAlias = Any
"""A value in LLVM's IR."""

I64, I32, I8, I1 = map(ir.IntType, (64, 32, 8, 1))
F64, VOID = ir.DoubleType(), ir.VoidType()
CACHE_LINE = 64
_EVERY_LEVEL, _DATA_CACHE = I32(3), I32(1)


def call(builder: Any, name: str, returns: Any, *args: Register) -> Register:
    """Call an intrinsic, which is declared on its first use."""
    module, signature = builder.module, ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(module.globals.get(name) or ir.Function(module, signature, name), args)


class Function:
    """An LLVM function of int64 arguments, with the few idioms that these loops need."""

    def __init__(self, module: Any, name: str, arguments: int, exported: bool = False) -> None:
        self.llvm = ir.Function(module, ir.FunctionType(VOID, [I64] * arguments), name)
        self.llvm.linkage = "" if exported else "internal"
        self._variables = ir.IRBuilder(self.llvm.append_basic_block())
        self.b = ir.IRBuilder(self.llvm.append_basic_block())
        self._variables.position_before(self._variables.branch(self.b.block))

    def variable(self, first_value: Register) -> Register:
        """A slot on the stack, which LLVM keeps in a register where it can."""
        slot = self._variables.alloca(first_value.type)
        self.b.store(first_value, slot)
        return slot

    def offset(self, address: Register, index: Register, stride: int = 8) -> Register:
        return self.b.add(address, self.b.mul(I64(int(index)) if isinstance(index, int) else index, I64(stride)))

    def pointer(self, address: Register, kind: Any = I8) -> Register:
        return self.b.inttoptr(address, kind.as_pointer())

    def load(self, address: Register, kind: Any = I64) -> Register:
        return self.b.load(self.pointer(address, kind), align=1)

    def store(self, address: Register, value: Register) -> None:
        self.b.store(value, self.pointer(address, value.type), align=1)

    def copy(self, target: Register, source: Register, size: Register) -> None:
        call(self.b, "llvm.memcpy.p0.p0.i64", VOID, self.pointer(target), self.pointer(source), size, I1(0))

    def fill(self, target: Register, byte: int, size: Register) -> None:
        call(self.b, "llvm.memset.p0.i64", VOID, self.pointer(target), I8(byte), size, I1(0))

    def prefetch(self, address: Register, to_write: bool) -> None:
        """Asking for write access also takes the line from a core that read it in the forward pass."""
        call(self.b, "llvm.prefetch.p0", VOID, self.pointer(address), I32(int(to_write)), _EVERY_LEVEL, _DATA_CACHE)

    def take_next(self, counter: Register) -> Register:
        return self.b.atomic_rmw("add", self.pointer(counter, I64), I64(1), "monotonic")

    def smaller(self, a: Register, b: Register) -> Register:
        return self.b.select(self.b.icmp_signed("<", a, b), a, b)

    def is_zero(self, value: Register) -> Register:
        return self.b.icmp_signed("==", value, value.type(0))

    @contextmanager
    def loop(self, count: Register) -> Iterator[Register]:
        b, before = self.b, self.b.block
        b.branch(head := b.append_basic_block())
        b.position_at_end(head)
        index = b.phi(I64)
        index.add_incoming(I64(0), before)
        with b.if_then(b.icmp_signed("<", index, count), likely=True):
            yield index
            index.add_incoming(b.add(index, I64(1)), b.block)
            b.branch(head)
