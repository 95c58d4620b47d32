"""Emits loops over scattered pieces of one tensor, such as the rows that a sparse gradient names.

A piece is its first element, its length, and an address for each operand that it carries. The other operands are
found from its first element. The table's length is the number of pieces, and a chunk is several of them.
"""

from collections.abc import Sequence
from typing import Any

from ..graph import Pass
from ..nodes import ITEM_SIZES, Operand, Scope
from ..table import LENGTH
from .body import Body
from .builder import CACHE_LINE, I64, Register
from .loops import Job, Loops

PIECES_IN_CHUNK = 64
_LEAD_PIECES, _PREFETCHED_BYTES = 6, 1024  # the hardware follows a longer piece by itself


class ScatteredLoops(Loops):
    def __init__(self, module: Any, operands: Sequence[Operand], one_pass: Pass, carried: Sequence[Operand]) -> None:
        self._carried = carried
        super().__init__(module, operands, one_pass)

    def _body(self) -> Body:
        return Body(self._module, self._pass, prefetches=False)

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
        f, cells = self._f, 2 + len(self._carried)
        piece = f.offset(self._job[Job.PIECES], number, 8 * cells)
        start, length, *addresses = (f.load(f.offset(piece, cell)) for cell in range(cells))
        carried = dict(zip(self._carried, addresses, strict=True))
        at = {o: carried.get(o) or self._advanced(f.load(self._cell(o, column)), o, start) for o in body.operands}
        return start, length, at
