"""Emits the loops that walk a `Table` and apply a graph to the memory that it points at.

`prepare(job)` runs the prologue for every tensor. Then any number of threads call `work(job)`. Each drains its
own share of the chunks, which is likely to be in its cache, and then helps with the others'.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..graph import ITEM_SIZES, Graph, Node, Operand, Scope
from ..table import CHUNK
from .arithmetic import TYPES, Arithmetic, Value
from .body import emit_body, group_bytes, group_size
from .builder import I32, I64, Function

SHARE_CELLS = 16
"""A share is (cursor, first chunk, end), padded so that no two cursors lie in one cache line."""

_FLUSH_SUBNORMALS = 0x8040  # the FTZ and DAZ bits of MXCSR


class Job(IntEnum):
    """The int64 fields of the one argument that both entry points take."""

    TABLE = 0
    COLUMNS = 1
    COEFFICIENTS = 2  # float64 scratch: for each tensor, whether to proceed and then its coefficients
    CHUNKS = 3
    SHARES = 4
    SHARE_COUNT = 5
    THREAD_NUMBER = 6  # the address of an `int ()` function, or 0 to hand out tickets
    TICKET = 7


class JobFunction(Function):
    """A function whose first argument is the job."""

    def __init__(self, module: Any, name: str, graph: Graph, arguments: int = 1) -> None:
        super().__init__(module, name, arguments)
        self.graph = graph
        self.job = {field: self.load(self.offset(self.llvm.args[0], field)) for field in Job}

    def cell(self, operand: Operand | None, column: Value) -> Value:
        """The address of an operand's cell in the table, or with `None` that of the size."""
        row = self.graph.operands.index(operand) if operand else len(self.graph.operands)
        return self.offset(self.offset(self.job[Job.TABLE], self.job[Job.COLUMNS], 8 * row), column)

    def coefficients(self, column: Value) -> Value:
        return self.offset(self.job[Job.COEFFICIENTS], column, 8 * (1 + len(self.graph.coefficients)))

    def share(self, number: Value) -> Value:
        return self.offset(self.job[Job.SHARES], number, 8 * SHARE_CELLS)


def emit(module: Any, graph: Graph) -> None:
    _emit_prepare(module, graph)
    _emit_work(module, graph, _emit_chunk(module, graph, emit_body(module, graph)))


def _emit_prepare(module: Any, graph: Graph) -> None:
    f = JobFunction(module, f"{module.name}_prepare", graph)
    with f.loop(f.job[Job.SHARE_COUNT]) as number:
        f.store(f.share(number), f.load(f.offset(f.share(number), 1)))
    with f.loop(f.job[Job.COLUMNS]) as column:

        def load(node: Node) -> Value:
            cell = f.cell(node.detail, column)
            return f.load(cell if node.scope == Scope.NUMBER else f.load(cell), TYPES[node.dtype])

        value, row = Arithmetic(f.b, 1, {}, load), f.coefficients(column)
        f.store(row, f.b.zext(value(graph.proceed), I64))
        with f.b.if_then(value(graph.proceed)):
            counters = {operand: value(node) for operand, node in graph.counters.items()}
            for slot, node in enumerate(graph.coefficients, 1):
                f.store(f.offset(row, slot), value(node))
            for operand, counter in counters.items():
                f.store(f.load(f.cell(operand, column)), counter)
    f.b.ret_void()


def _emit_chunk(module: Any, graph: Graph, body: Any) -> Any:
    """`chunk(job, column, start)` covers up to CHUNK elements of one tensor."""
    f = JobFunction(module, "chunk", graph, 3)
    f.llvm.linkage = "internal"
    b, (_, column, start) = f.b, f.llvm.args
    coefficients, lanes = f.coefficients(column), group_size(graph)
    with b.if_then(cgutils.is_null(b, f.load(coefficients))):
        b.ret_void()

    def addresses(element: Value) -> dict[Operand, Value]:
        group = b.udiv(element, I64(lanes))
        return {
            operand: f.offset(f.load(f.cell(operand, column)), group, group_bytes(graph, operand))
            for operand in graph.in_scope(Scope.ELEMENT, Scope.BLOCK)
        }

    remaining = b.sub(f.load(f.cell(None, column)), start)
    length = b.select(b.icmp_signed("<", remaining, I64(CHUNK)), remaining, I64(CHUNK))
    whole, left_over = b.udiv(length, I64(lanes)), b.urem(length, I64(lanes))
    total = cgutils.alloca_once_value(b, b.call(body, [whole, start, coefficients, *addresses(start).values()]))

    # The last few elements go through the same code in a zero-padded copy, so no access leaves a tensor.
    with b.if_then(cgutils.is_not_null(b, left_over)):
        tail_start = f.offset(start, whole, lanes)
        tails = addresses(tail_start)
        padded = dict(tails)
        for operand in graph.in_scope(Scope.ELEMENT):
            scratch = cgutils.alloca_once(b, ir.VectorType(TYPES[operand.dtype], lanes), zfill=True)
            padded[operand] = b.ptrtoint(scratch, I64)

        def copy(operands: list[Operand], source: dict[Operand, Value], target: dict[Operand, Value]) -> None:
            for o in operands:
                cgutils.raw_memcpy(b, f.pointer(target[o]), f.pointer(source[o]), left_over, ITEM_SIZES[o.dtype])

        copy(graph.in_scope(Scope.ELEMENT), tails, padded)
        b.store(b.fadd(b.load(total), b.call(body, [I64(1), tail_start, coefficients, *padded.values()])), total)
        copy([operand for operand in graph.arrays if operand.scope == Scope.ELEMENT], padded, tails)

    for operand in graph.in_scope(Scope.CHUNK):
        f.store(f.offset(f.load(f.cell(operand, column)), b.udiv(start, I64(CHUNK))), b.load(total))
    b.ret_void()
    return f.llvm


def _emit_work(module: Any, graph: Graph, chunk: Any) -> None:
    f = JobFunction(module, f"{module.name}_work", graph)
    b, (job,) = f.b, f.llvm.args
    own_share = cgutils.alloca_once(b, I64)
    with b.if_else(cgutils.is_null(b, f.job[Job.THREAD_NUMBER])) as (anonymous, numbered):
        with anonymous:
            b.store(f.take_next(f.offset(job, Job.TICKET)), own_share)
        with numbered:
            thread_number = f.pointer(f.job[Job.THREAD_NUMBER], ir.FunctionType(I32, []))
            b.store(b.zext(b.call(thread_number, []), I64), own_share)

    with _subnormals_flushed(f), f.loop(f.job[Job.SHARE_COUNT]) as visited:
        share = f.share(b.urem(b.add(b.load(own_share), visited), f.job[Job.SHARE_COUNT]))
        claim = b.append_basic_block()
        b.branch(claim)
        b.position_at_end(claim)
        number = f.take_next(share)
        with b.if_then(b.icmp_signed("<", number, f.load(f.offset(share, 2)))):
            entry = f.offset(f.job[Job.CHUNKS], number, 16)
            b.call(chunk, [job, f.load(entry), f.load(f.offset(entry, 1))])
            b.branch(claim)
    b.ret_void()


@contextmanager
def _subnormals_flushed(f: Function) -> Iterator[None]:
    """Idle moments decay into subnormals, on which x86 can be a hundred times slower. Arm is not."""
    if not f.b.module.triple.startswith("x86"):
        yield
        return
    saved, flushing = cgutils.alloca_once(f.b, I32), cgutils.alloca_once(f.b, I32)
    f.call("llvm.x86.sse.stmxcsr", saved)
    f.b.store(f.b.or_(f.b.load(saved), I32(_FLUSH_SUBNORMALS)), flushing)
    f.call("llvm.x86.sse.ldmxcsr", flushing)
    yield
    f.call("llvm.x86.sse.ldmxcsr", saved)
