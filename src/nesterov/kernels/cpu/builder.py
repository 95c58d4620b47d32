"""Shorthand for writing LLVM functions that address memory by number."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .arithmetic import Value

I64, I32, I8, F64, VOID = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.DoubleType(), ir.VoidType()


class Function:
    """An LLVM function of int64 arguments, with the few idioms that these loops need."""

    def __init__(self, module: Any, name: str, arguments: int, returns: Any = VOID) -> None:
        self.llvm = ir.Function(module, ir.FunctionType(returns, [I64] * arguments), name)
        self.b = ir.IRBuilder(self.llvm.append_basic_block())

    def offset(self, address: Value, index: Value, stride: int = 8) -> Value:
        return self.b.add(address, self.b.mul(I64(int(index)) if isinstance(index, int) else index, I64(stride)))

    def pointer(self, address: Value, kind: Any = I8) -> Value:
        return self.b.inttoptr(address, kind.as_pointer())

    def load(self, address: Value, kind: Any = I64) -> Value:
        return self.b.load(self.pointer(address, kind), align=1)

    def store(self, address: Value, value: Value) -> None:
        self.b.store(value, self.pointer(address, value.type), align=1)

    def take_next(self, counter: Value) -> Value:
        return self.b.atomic_rmw("add", self.pointer(counter, I64), I64(1), "monotonic")

    def call(self, name: str, *args: Value) -> Value:
        signature = ir.FunctionType(VOID, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), args)

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        with cgutils.for_range(self.b, count) as loop:
            yield loop.index
