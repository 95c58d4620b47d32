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

from ..graph import BLOCK, ITEM_SIZES, Graph, Node, Operand, Scope
from ..table import CHUNK
from .arithmetic import TYPES, Arithmetic, Value, broadcast, convert, sum_lanes

I64, I32, I8, F64, VOID = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.DoubleType(), ir.VoidType()

SHARE_CELLS = 16
"""A share is (cursor, first chunk, end), padded so that no two cursors lie in one cache line."""

_PREFETCH_ELEMENTS = int(__import__("os").environ.get("PF", 0))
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
    lanes = BLOCK if graph.in_scope(Scope.BLOCK) else int(__import__("os").environ.get("LANES", 32))
    _emit_prepare(module, graph)
    _emit_work(module, graph, _emit_chunk(module, graph, lanes, _emit_vectors(module, graph, lanes)))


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


def _emit_vectors(module: Any, graph: Graph, lanes: int) -> Any:
    """`vectors(count, first_index, coefficients, *addresses)` is the inner loop. It returns the sum output."""
    operands = graph.in_scope(Scope.ELEMENT, Scope.BLOCK)
    f = Function(module, "vectors", 3 + len(operands), F64)
    f.llvm.linkage = "internal"
    f.llvm.attributes.add("noinline")
    b, (count, first_index, coefficients, *addresses) = f.b, f.llvm.args
    leaves = {
        node: f.load(f.offset(coefficients, slot), TYPES[node.dtype]) for slot, node in enumerate(graph.coefficients, 1)
    }
    summed = next((node for operand, node in graph.arrays.items() if operand.scope == Scope.CHUNK), None)
    sum_dtype = summed.dtype if summed is not None else "float64"
    sums = cgutils.alloca_once_value(b, ir.VectorType(TYPES[sum_dtype], lanes)(None))

    with f.loop(count) as vector:
        here = {
            operand: f.offset(address, vector, _vector_bytes(operand, lanes))
            for operand, address in zip(operands, addresses, strict=True)
        }
        for operand in graph.in_scope(Scope.ELEMENT) if _PREFETCH_ELEMENTS else ():
            for line in range(0, _vector_bytes(operand, lanes), 64):
                ahead = f.pointer(b.add(here[operand], I64(_PREFETCH_ELEMENTS * ITEM_SIZES[operand.dtype] + line)))
                f.call("llvm.prefetch.p0", ahead, I32(0), I32(int(__import__("os").environ.get("LOC", 3))), I32(1))

        def load(node: Node) -> Value:
            if node.op == "index":
                first = b.trunc(f.offset(first_index, vector, lanes), I32)
                return b.add(broadcast(b, first, lanes), ir.VectorType(I32, lanes)(list(range(lanes))))
            kind = TYPES[node.dtype]
            return f.load(here[node.detail], ir.VectorType(kind, lanes) if node.scope == Scope.ELEMENT else kind)

        value = Arithmetic(b, lanes, leaves, load)
        for operand, result in [(operand, value(node)) for operand, node in graph.arrays.items()]:
            if operand.scope == Scope.CHUNK:
                b.store(b.fadd(b.load(sums), result), sums)
            else:
                f.store(here[operand], result)
    b.ret(sum_lanes(b, convert(b, b.load(sums), sum_dtype, "float64")))
    return f.llvm


def _emit_chunk(module: Any, graph: Graph, lanes: int, vectors: Any) -> Any:
    """`chunk(job, column, start)` covers up to CHUNK elements of one tensor."""
    f = JobFunction(module, "chunk", graph, 3)
    f.llvm.linkage = "internal"
    b, (_, column, start) = f.b, f.llvm.args
    coefficients = f.coefficients(column)
    with b.if_then(cgutils.is_null(b, f.load(coefficients))):
        b.ret_void()

    def addresses(element: Value) -> dict[Operand, Value]:
        vector = b.udiv(element, I64(lanes))
        return {
            operand: f.offset(f.load(f.cell(operand, column)), vector, _vector_bytes(operand, lanes))
            for operand in graph.in_scope(Scope.ELEMENT, Scope.BLOCK)
        }

    remaining = b.sub(f.load(f.cell(None, column)), start)
    length = b.select(b.icmp_signed("<", remaining, I64(CHUNK)), remaining, I64(CHUNK))
    whole, left_over = b.udiv(length, I64(lanes)), b.urem(length, I64(lanes))
    total = cgutils.alloca_once_value(b, b.call(vectors, [whole, start, coefficients, *addresses(start).values()]))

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
        b.store(b.fadd(b.load(total), b.call(vectors, [I64(1), tail_start, coefficients, *padded.values()])), total)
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


def _vector_bytes(operand: Operand, lanes: int) -> int:
    return ITEM_SIZES[operand.dtype] * (lanes if operand.scope == Scope.ELEMENT else 1)
