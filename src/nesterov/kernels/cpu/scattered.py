"""Emits loops over scattered pieces of one tensor, such as the rows that a sparse gradient names.

The table's length is the number of pieces, and a chunk is several of them.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from ..graph import Pass
from ..nodes import ITEM_SIZES, Operand, Scope
from ..table import LENGTH
from .body import Body
from .builder import CACHE_LINE, I64, Register
from .loops import Job, Loops

PIECES_IN_CHUNK = 64
_LEAD_PIECES, _PREFETCHED_BYTES = 6, 1024  # the hardware follows a longer piece by itself


class Piece(IntEnum):
    """The int64 fields of a piece. The last three are addresses, for operands that do not lie like the weight."""

    START = 0
    LENGTH = 1
    GRAD = 2
    MASK = 3
    MOMENT = 4


Carried = tuple[tuple[str, Piece], ...]
"""The operands whose addresses each piece carries."""


class ScatteredLoops(Loops):
    _prefetches_ahead = False

    def __init__(self, module: Any, operands: Sequence[Operand], one_pass: Pass, carried: Carried) -> None:
        self._carried = dict(carried)
        super().__init__(module, operands, one_pass)

    def _emit_chunk(self, body: Body) -> Any:
        f = self._begin("chunk", 3)
        b, (_, column, first) = f.b, f.llvm.args
        count = f.load(self._cell(LENGTH, column))
        with f.loop(f.smaller(b.sub(count, first), I64(PIECES_IN_CHUNK))) as done:
            number = b.add(first, done)
            _, length, later = self._piece(
                body, column, f.smaller(b.add(number, I64(_LEAD_PIECES)), b.sub(count, I64(1)))
            )
            for operand, address in later.items():
                size = b.mul(length, I64(ITEM_SIZES[operand.dtype])) if operand.scope == Scope.ELEMENT else I64(1)
                lines = b.udiv(b.add(f.smaller(size, I64(_PREFETCHED_BYTES)), I64(CACHE_LINE - 1)), I64(CACHE_LINE))
                with f.loop(lines) as line:
                    f.prefetch(f.offset(address, line, CACHE_LINE), operand in self._pass.stores)
            self._cover(body, column, *self._piece(body, column, number), I64(0))
        b.ret_void()
        return f.llvm

    def _piece(
        self, body: Body, column: Register, number: Register
    ) -> tuple[Register, Register, dict[Operand, Register]]:
        f = self._f
        piece = f.offset(self._job[Job.PIECES], number, 8 * len(Piece))
        start, length = f.load(f.offset(piece, Piece.START)), f.load(f.offset(piece, Piece.LENGTH))

        def address(operand: Operand) -> Register:
            if operand.name in self._carried:
                return f.load(f.offset(piece, self._carried[operand.name]))
            return self._advanced(f.load(self._cell(operand, column)), operand, start)

        return start, length, {operand: address(operand) for operand in body.operands}
