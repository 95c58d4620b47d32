"""Emits the loops that walk a `Table` and apply a pass to the memory that it points at.

`prepare(job)` runs the prologue for every tensor. Then any number of threads call `work(job)`. Each drains its
own share of the chunks, which is likely to be in its cache, and then helps with the others'. `run(job)` does both.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

from llvmlite import ir

from ..graph import IDENTITIES, Pass
from ..nodes import BLOCK, ITEM_SIZES, Node, Operand, Scope
from ..table import CHUNK, LENGTH, SETTINGS_AT, rows_for, settings_of
from .arithmetic import TYPES, Arithmetic
from .body import FIRST_COEFFICIENT, Body
from .builder import F64, I32, I64, VOID, Function, Register, call
from .elementary import lowered

SHARE_CELLS = 16
"""A share is (cursor, first chunk, end), padded so that no two cursors lie in one cache line."""

_FLUSH_SUBNORMALS = 0x8040  # the FTZ and DAZ bits of MXCSR


class Job(IntEnum):
    """The int64 fields of the one argument that the entry points take."""

    TABLE = 0
    COLUMNS = 1
    COEFFICIENTS = 2  # scratch, in which the prologue leaves a row for each tensor
    CHUNKS = 3
    SHARES = 4
    THREADS = 5
    PARALLEL = 6  # the address of GOMP_parallel
    THREAD_NUMBER = 7  # the address of an `int ()` function, or 0 to hand out tickets
    TICKET = 8
    PIECES = 9  # of a scattered pass


class Loops:
    _prefetches_ahead = True

    def __init__(self, module: Any, operands: Sequence[Operand], one_pass: Pass) -> None:
        self._module, self._pass = module, one_pass.rewritten(lowered)
        self._rows, self._settings = rows_for(operands), settings_of(operands)
        quick, exceptions = _without_precautions(one_pass)
        passes = [self._pass] if quick.stores == self._pass.stores else [self._pass, quick]
        self._given = [*dict.fromkeys(node for each in passes for node in each.coefficients())]
        self.row_length = FIRST_COEFFICIENT + len(self._given)
        body = partial(Body, module, coefficients=self._given, prefetches=self._prefetches_ahead)
        bodies = [careful := body(self._pass)]
        if len(passes) > 1:
            bodies.append(body(quick, exceptions=(exceptions, careful)))
        self._emit_run(self._emit_prepare(), self._emit_work([*map(self._emit_chunk, bodies)]))

    def _begin(self, name: str, arguments: int = 1, exported: bool = False) -> Function:
        """Start a function whose first argument is the job."""
        f = self._f = Function(self._module, self._module.get_unique_name(name), arguments, exported)
        self._job = {field: f.load(f.offset(f.llvm.args[0], field)) for field in Job}
        return f

    def _cell(self, operand: Operand, column: Register) -> Register:
        f, table = self._f, self._job[Job.TABLE]
        if operand.scope == Scope.SETTING:
            return f.offset(f.offset(table, f.load(self._cell(SETTINGS_AT, column))), self._settings.index(operand))
        return f.offset(f.offset(table, self._job[Job.COLUMNS], 8 * self._rows.index(operand)), column)

    def _coefficients(self, column: Register) -> Register:
        return self._f.offset(self._job[Job.COEFFICIENTS], column, 8 * self.row_length)

    def _share(self, number: Register) -> Register:
        return self._f.offset(self._job[Job.SHARES], number, 8 * SHARE_CELLS)

    def _emit_prepare(self) -> Any:
        f, one_pass = self._begin("prepare", exported=True), self._pass
        f.llvm.attributes.add("noinline")
        with f.loop(self._job[Job.THREADS]) as number:
            f.store(self._share(number), f.load(f.offset(self._share(number), 1)))
        with f.loop(self._job[Job.COLUMNS]) as column:

            def load(node: Node) -> Register:
                cell = self._cell(node.detail, column)
                return f.load(f.load(cell) if node.scope == Scope.SCALAR else cell, TYPES[node.dtype])

            value, row = Arithmetic(f.b, 1, {}, load), self._coefficients(column)
            f.store(row, f.b.zext(value(one_pass.proceed), I64))
            with f.b.if_then(value(one_pass.proceed)):
                counters = {operand: value(node) for operand, node in one_pass.counters.items()}
                f.store(f.offset(row, 1), f.b.zext(value(one_pass.flush), I64))
                for slot, node in enumerate(self._given, FIRST_COEFFICIENT):
                    f.store(f.offset(row, slot), value(node))
                for operand, counter in counters.items():
                    f.store(f.load(self._cell(operand, column)), counter)
        f.b.ret_void()
        return f.llvm

    def _emit_chunk(self, body: Body) -> Any:
        """`chunk(job, column, start)` covers up to CHUNK elements of one tensor."""
        f, reductions = self._begin("chunk", 3), self._pass.reductions
        b, (_, column, start) = f.b, f.llvm.args
        identities = ir.ArrayType(F64, len(reductions))([IDENTITIES[reduction.op] for reduction in reductions])
        results = b.ptrtoint(f.variable(identities), I64)
        length = f.smaller(b.sub(f.load(self._cell(LENGTH, column)), start), I64(CHUNK))
        addresses = {o: self._advanced(f.load(self._cell(o, column)), o, start) for o in body.operands}
        self._cover(body, column, start, length, addresses, results)
        for place, reduction in enumerate(reductions):
            part = f.offset(f.load(self._cell(reduction.parts, column)), b.udiv(start, I64(CHUNK)))
            f.store(part, f.load(f.offset(results, place), F64))
        b.ret_void()
        return f.llvm

    def _advanced(self, address: Register, operand: Operand, elements: Register) -> Register:
        values = self._f.b.udiv(elements, I64(BLOCK)) if operand.scope == Scope.BLOCK else elements
        return self._f.offset(address, values, ITEM_SIZES[operand.dtype])

    def _cover(
        self,
        body: Body,
        column: Register,
        start: Register,
        length: Register,
        at: dict[Operand, Register],
        results: Register,
    ) -> None:
        """Run the body over `length` elements, of which the first is the tensor's element `start` and lies `at`."""
        f, b, coefficients = self._f, self._f.b, self._coefficients(column)
        left_over = b.urem(length, I64(body.group_size))
        whole = b.sub(length, left_over)
        b.call(body.function, [whole, start, coefficients, results, *at.values()])

        # The last few elements go through the same code in a zero-padded copy, so no access leaves a tensor.
        with b.if_then(b.not_(f.is_zero(left_over))):
            tails = {operand: self._advanced(address, operand, whole) for operand, address in at.items()}
            sizes = {o: b.mul(left_over, I64(ITEM_SIZES[o.dtype])) for o in tails if o.scope == Scope.ELEMENT}
            padded = {}
            for operand, size in sizes.items():
                padded[operand] = b.ptrtoint(f.variable(ir.ArrayType(TYPES[operand.dtype], body.group_size)(None)), I64)
                f.copy(padded[operand], tails[operand], size)
            b.call(body.function, [left_over, b.add(start, whole), coefficients, results, *(tails | padded).values()])
            for operand in (operand for operand in sizes if operand in self._pass.stores):
                f.copy(tails[operand], padded[operand], sizes[operand])

    def _emit_work(self, chunks: list[Any]) -> Any:
        """The last of `chunks` is for a tensor whose subnormals are flushed."""
        f = self._begin("work", exported=True)
        f.llvm.attributes.add("noinline")
        b, (job,), threads = f.b, f.llvm.args, self._job[Job.THREADS]
        own_share = f.variable(I64(0))
        with b.if_else(f.is_zero(self._job[Job.THREAD_NUMBER])) as (anonymous, numbered):
            with anonymous:
                b.store(f.take_next(f.offset(job, Job.TICKET)), own_share)
            with numbered:
                thread_number = f.pointer(self._job[Job.THREAD_NUMBER], ir.FunctionType(I32, []))
                b.store(b.zext(b.call(thread_number, []), I64), own_share)

        with _flags_kept(f) as set_flushing, f.loop(threads) as visited:
            share = self._share(b.urem(b.add(b.load(own_share), visited), threads))
            b.branch(claim := b.append_basic_block())
            b.position_at_end(claim)
            number = f.take_next(share)
            with b.if_then(b.icmp_signed("<", number, f.load(f.offset(share, 2)))):
                entry = f.offset(self._job[Job.CHUNKS], number, 16)
                row = self._coefficients(column := f.load(entry))
                with b.if_then(b.not_(f.is_zero(f.load(row)))):
                    set_flushing(flushes := f.load(f.offset(row, 1)))
                    chunk = b.select(f.is_zero(flushes), chunks[0], chunks[-1])
                    b.call(chunk, [job, column, f.load(f.offset(entry, 1))])
                b.branch(claim)
        b.ret_void()
        return f.llvm

    def _emit_run(self, prepare: Any, work: Any) -> None:
        f = self._begin("run", exported=True)
        b, (job,), threads = f.b, f.llvm.args, self._job[Job.THREADS]
        b.call(prepare, [job])
        with b.if_else(b.icmp_signed("==", threads, I64(1))) as (alone, together):
            with alone:
                b.call(work, [job])
            with together:
                parallel = f.pointer(self._job[Job.PARALLEL], ir.FunctionType(VOID, [I64, I64, I32, I32]))
                b.call(parallel, [b.ptrtoint(work, I64), job, b.trunc(threads, I32), I32(0)])
        b.ret_void()


def _without_precautions(one_pass: Pass) -> tuple[Pass, list[Node]]:
    """The pass for a tensor whose subnormals the processor flushes, and the masks of the blocks that it cannot take."""
    exceptions = []

    def quickly(node: Node) -> Node:
        if node.op == "usually":
            exceptions.append(node.args[2])
        return node.args[0] if node.op in ("either", "usually") else lowered(node)

    return one_pass.rewritten(quickly), exceptions


@contextmanager
def _flags_kept(f: Function) -> Iterator[Any]:
    """Yields a function that turns the flushing of subnormals on or off. Only x86 needs it: Arm is not slow."""
    if not f.b.module.triple.startswith("x86"):
        yield lambda _: None
        return
    b, saved = f.b, f.variable(I32(0))
    call(b, "llvm.x86.sse.stmxcsr", VOID, saved)
    current = f.variable(b.load(saved))

    def set_flushing(is_on: Register) -> None:
        wanted = b.or_(b.load(saved), b.mul(b.trunc(is_on, I32), I32(_FLUSH_SUBNORMALS)))
        with b.if_then(b.icmp_signed("!=", wanted, b.load(current))):
            b.store(wanted, current)
            call(b, "llvm.x86.sse.ldmxcsr", VOID, current)

    yield set_flushing
    call(b, "llvm.x86.sse.ldmxcsr", VOID, saved)
