"""Turns the entries of a sparse gradient into the pieces that `scattered` walks, with repeated rows summed.

It is one pass in machine code over a hash table, since sorting the ids would take longer than the step itself.
"""

from array import array
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..nodes import BLOCK, ITEM_SIZES
from .arithmetic import TYPES
from .builder import I64, Function, Register
from .compiler import entry_points, new_module, this_processor
from .scattered import Piece

_LANES = 8
_SCRAMBLER = I64(0x9E3779B97F4A7C15 - 2**64)  # 2^64 over the golden ratio


class Job(IntEnum):
    """The int64 fields of the function's argument."""

    IDS = 0
    VALUES = 1
    COUNT = 2
    BUCKET_BITS = 3
    BUCKETS = 4  # each is 0, or the address of a piece
    PIECES = 5
    SUMS = 6  # room for each piece's gradient
    MASKS = 7
    ROWS = 8
    WIDTH = 9
    FOUND = 10  # the result: the number of pieces, or −1 if an id is out of range


class Collector:
    """For one table. A piece is a row, or with `in_blocks` a block of 8-bit state with a mask of its rows.

    A row that is named once is read where it lies, unless `copies` asks for all gradients to be in `sums`.
    """

    def __init__(self, rows: int, width: int, dtype: str, in_blocks: bool, copies: bool) -> None:
        self._function, self._dtype = _compiled(dtype, in_blocks, copies or in_blocks), dtype
        self.piece_length, self._pieces_in_row = (BLOCK, -(-width // BLOCK) + 1) if in_blocks else (width, 1)
        self._job = array("q", bytes(8 * len(Job)))
        self._job[Job.ROWS], self._job[Job.WIDTH] = rows, width
        self._make_room(0)

    def _make_room(self, entries: int) -> None:
        """A page costs nothing until it is written."""
        self._room, most = 0, entries * self._pieces_in_row
        self.pieces: NDArray[np.int64] = np.empty((most, len(Piece)), np.int64)
        self.sums: NDArray[Any] = np.empty((most, self.piece_length), self._dtype)
        self._masks = np.empty((most, self.piece_length), np.uint8)
        self._buckets = np.empty(1 << _bucket_bits(most), np.int64)
        self.address = int(self.pieces.ctypes.data)
        """Of the pieces."""
        arrays = self._buckets, self.pieces, self.sums, self._masks
        self._job[Job.BUCKETS : Job.ROWS] = array("q", [each.ctypes.data for each in arrays])
        self._room = entries

    def collect(self, ids: int, values: int, count: int) -> int:
        """Given the addresses of contiguous ids and rows, return the number of pieces, or −1 for a wrong id."""
        if count > self._room:
            self._make_room(count + count // 2)
        job = self._job
        job[: Job.BUCKETS] = array("q", (ids, values, count, _bucket_bits(count * self._pieces_in_row)))
        self._function(job.buffer_info()[0])
        return job[-1]


def _bucket_bits(pieces: int) -> int:
    return pieces.bit_length() + 1  # so at least half of the buckets stay empty


@cache
def _compiled(dtype: str, in_blocks: bool, copies: bool) -> Any:
    _Emitter(source := new_module(this_processor()), dtype, in_blocks, copies)
    (function,), engine = entry_points(source, ["collect"])
    function.engine = engine
    return function


class _Emitter:
    def __init__(self, module: Any, dtype: str, in_blocks: bool, copies: bool) -> None:
        f = self._f = Function(module, "collect", 1, exported=True)
        b, self._type, self._size = f.b, TYPES[dtype], ITEM_SIZES[dtype]
        job = self._job = {field: f.load(f.offset(f.llvm.args[0], field)) for field in Job}
        self._copies, self._found = copies, f.variable(I64(0))
        self._unit, result = I64(BLOCK) if in_blocks else job[Job.WIDTH], f.offset(f.llvm.args[0], Job.FOUND)

        f.fill(job[Job.BUCKETS], 0, b.shl(I64(8), job[Job.BUCKET_BITS]))
        with f.loop(job[Job.COUNT]) as entry:
            row = f.load(f.offset(job[Job.IDS], entry))
            with b.if_then(b.icmp_unsigned(">=", row, job[Job.ROWS])):
                f.store(result, I64(-1))
                b.ret_void()
            start = b.mul(row, job[Job.WIDTH])
            values = f.offset(job[Job.VALUES], b.mul(entry, job[Job.WIDTH]), self._size)
            self._add_to_blocks(start, values) if in_blocks else self._add_to_row(start, values)
        f.store(result, b.load(self._found))
        b.ret_void()

    def _add_to_row(self, start: Register, values: Register) -> None:
        f, b, width = self._f, self._f.b, self._unit
        piece, is_new = self._piece_at(start)
        cell, own, row_bytes = f.offset(piece, Piece.GRAD), self._own(piece, Job.SUMS), b.mul(width, I64(self._size))
        with b.if_else(is_new) as (first, repeated):
            with first:
                f.store(cell, own if self._copies else values)
                f.store(f.offset(piece, Piece.LENGTH), width)
                if self._copies:
                    f.copy(own, values, row_bytes)
            with repeated:
                with b.if_then(b.icmp_signed("!=", f.load(cell), own)):
                    f.copy(own, f.load(cell), row_bytes)
                    f.store(cell, own)
                self._add(own, values, width)

    def _add_to_blocks(self, start: Register, values: Register) -> None:
        f, b, job = self._f, self._f.b, self._job
        end, first_block = b.add(start, job[Job.WIDTH]), b.udiv(start, self._unit)
        with f.loop(b.sub(b.udiv(b.add(end, I64(BLOCK - 1)), self._unit), first_block)) as number:
            begins = b.mul(b.add(first_block, number), self._unit)
            piece, is_new = self._piece_at(begins)
            sums, mask = self._own(piece, Job.SUMS), self._own(piece, Job.MASKS)
            with b.if_then(is_new):
                left = b.sub(b.mul(job[Job.ROWS], job[Job.WIDTH]), begins)
                for cell, value in {
                    Piece.LENGTH: f.smaller(self._unit, left),
                    Piece.GRAD: sums,
                    Piece.MASK: mask,
                }.items():
                    f.store(f.offset(piece, cell), value)
                f.fill(sums, 0, I64(BLOCK * self._size))
                f.fill(mask, 0, self._unit)
            low = b.select(f.is_zero(number), start, begins)
            count, skipped = b.sub(f.smaller(end, b.add(begins, self._unit)), low), b.sub(low, begins)
            self._add(f.offset(sums, skipped, self._size), f.offset(values, b.sub(low, start), self._size), count)
            f.fill(b.add(mask, skipped), 1, count)

    def _piece_at(self, start: Register) -> tuple[Register, Register]:
        """The address of the piece that starts there, and whether it was only now added."""
        f, b, bits = self._f, self._f.b, self._job[Job.BUCKET_BITS]
        probe = f.variable(b.lshr(b.mul(start, _SCRAMBLER), b.sub(I64(64), bits)))
        b.branch(look := b.append_basic_block())
        b.position_at_end(look)
        bucket = f.offset(self._job[Job.BUCKETS], b.load(probe))
        is_new = f.is_zero(f.load(bucket))
        with b.if_then(is_new, likely=True):
            f.store(bucket, added := f.offset(self._job[Job.PIECES], b.load(self._found), 8 * len(Piece)))
            f.store(f.offset(added, Piece.START), start)
            b.store(b.add(b.load(self._found), I64(1)), self._found)
        with b.if_then(b.icmp_signed("!=", f.load(f.offset(piece := f.load(bucket), Piece.START)), start)):
            b.store(b.and_(b.add(b.load(probe), I64(1)), b.sub(b.shl(I64(1), bits), I64(1))), probe)
            b.branch(look)
        return piece, is_new

    def _own(self, piece: Register, field: Job) -> Register:
        """A piece's place in the sums or in the masks."""
        f, b = self._f, self._f.b
        number = b.udiv(b.sub(piece, self._job[Job.PIECES]), I64(8 * len(Piece)))
        return f.offset(self._job[field], b.mul(number, self._unit), self._size if field is Job.SUMS else 1)

    def _add(self, target: Register, source: Register, count: Register) -> None:
        f, b, done = self._f, self._f.b, I64(0)
        for lanes in (_LANES, 1):
            kind, rounds = ir.VectorType(self._type, lanes), b.udiv(b.sub(count, done), I64(lanes))
            with f.loop(rounds) as number:
                place = b.add(done, b.mul(number, I64(lanes)))
                to, more = (f.offset(address, place, self._size) for address in (target, source))
                f.store(to, b.fadd(f.load(to, kind), f.load(more, kind)))
            done = b.mul(rounds, I64(lanes))
