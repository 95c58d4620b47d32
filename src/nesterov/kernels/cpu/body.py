"""Emits the inner loop: a pass's body over consecutive groups of elements."""

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

from llvmlite import ir

from ..graph import IDENTITIES, Pass
from ..nodes import BLOCK, ITEM_SIZES, Node, Operand, Scope
from .arithmetic import TYPES, Arithmetic, broadcast, combine, combine_lanes, convert, is_ramp, max_lanes
from .builder import CACHE_LINE, F64, I32, I64, Function, Register

FIRST_COEFFICIENT = 2
"""The prologue leaves a row of 8-byte cells for each tensor: `proceed`, `flush` and then the coefficients."""

_LANES = 32  # LLVM splits a vector over as many registers as the processor needs
_LANE_NUMBERS = ir.VectorType(I32, _LANES)(list(range(_LANES)))
# Measured optima for the bytes in flight over all operands. A narrow one needs a longer lead to cover as many lines.
_LEAD_BYTES, _NARROW_LEAD_BYTES = 5120, 12288


class Body:
    """`function(count, first_index, row, results, *addresses)` covers the groups that hold `count` elements.

    It combines each reduction into its float64 in `results`.
    """

    def __init__(
        self,
        module: Any,
        one_pass: Pass,
        coefficients: Sequence[Node],
        prefetches: bool,
        exceptions: "tuple[Sequence[Node], Body] | None" = None,
    ) -> None:
        """Where one of the masks of `exceptions` holds for a block, its other body takes that block."""
        self.operands: list[Operand] = exceptions[1].operands if exceptions else one_pass.array_operands()
        self._pass, self._prefetches, self._exceptions = one_pass, prefetches, exceptions
        self.group_size = BLOCK if any(operand.scope == Scope.BLOCK for operand in self.operands) else _LANES
        """The elements in one round of the loop."""

        f = self._f = Function(module, module.get_unique_name("body"), 4 + len(self.operands))
        f.llvm.attributes.add("noinline")
        b, (count, first_index, row, results, *addresses) = f.b, f.llvm.args
        self._coefficients = {
            node: f.load(f.offset(row, slot), TYPES[node.dtype])
            for slot, node in enumerate(coefficients, FIRST_COEFFICIENT)
        }
        self._running = [f.variable(self._identity(each.op, each.of)) for each in one_pass.reductions]
        with f.loop(b.udiv(b.add(count, I64(self.group_size - 1)), I64(self.group_size))) as group:
            here = {o: f.offset(at, group, self.group_bytes(o)) for o, at in zip(self.operands, addresses, strict=True)}
            done = b.mul(group, I64(self.group_size))
            self._emit_group(here, b.add(first_index, done), b.sub(count, done))
        for place, (reduction, running) in enumerate(zip(one_pass.reductions, self._running, strict=True)):
            result = combine_lanes(b, reduction.op, convert(b, b.load(running), reduction.of.dtype, "float64"))
            f.store(f.offset(results, place), combine(b, reduction.op, f.load(f.offset(results, place), F64), result))
        b.ret_void()
        self.function = f.llvm

    def group_bytes(self, operand: Operand) -> int:
        return ITEM_SIZES[operand.dtype] * (self.group_size if operand.scope == Scope.ELEMENT else 1)

    def _identity(self, op: str, like: Node) -> Register:
        return broadcast(self._f.b, TYPES[like.dtype](IDENTITIES[op]), _LANES)

    def _emit_group(self, here: dict[Operand, Register], first_index: Register, remaining: Register) -> None:
        """A block is several vectors. They are finished one by one, so that few registers are live at once."""
        f, b, starts = self._f, self._f.b, range(0, self.group_size, _LANES)

        def address(operand: Operand, start: int) -> Register:
            return f.offset(here[operand], start * (operand.scope == Scope.ELEMENT), ITEM_SIZES[operand.dtype])

        @cache
        def read(operand: Operand, start: int) -> Register:
            kind = TYPES[operand.dtype]
            kind = ir.VectorType(kind, _LANES) if operand.scope == Scope.ELEMENT else kind
            return f.load(address(operand, start), kind)

        @cache
        def block_max(node: Node) -> Register:
            return max_lanes(b, [vector(node) for vector in vectors])

        def load(start: int, node: Node) -> Register:
            if node.op == "block_max":
                return block_max(node.args[0])
            if node.op == "index" or is_ramp(node):
                slope = vectors[0](node.args[1]) if node.args else I32(1)
                first = b.mul(b.trunc(b.add(first_index, I64(start)), I32), slope)
                return b.add(broadcast(b, first, _LANES), b.mul(_LANE_NUMBERS, broadcast(b, slope, _LANES)))
            return read(node.detail, start if node.scope == Scope.ELEMENT else 0)

        vectors = [Arithmetic(b, _LANES, self._coefficients, partial(load, start)) for start in starts]
        if not (self._exceptions and (masks := self._exceptions[0])):
            self._emit_stores(here, vectors, address, remaining)
            return
        is_exception = reduce(b.or_, map(vectors[0], masks))
        with b.if_else(is_exception, likely=False) as (exception, usual):
            with exception:
                _, _, row, results, *_ = f.llvm.args
                b.call(self._exceptions[1].function, [I64(self.group_size), first_index, row, results, *here.values()])
            with usual:
                self._emit_stores(here, vectors, address, remaining)

    def _emit_stores(
        self, here: dict[Operand, Register], vectors: list[Arithmetic], address: Any, remaining: Register
    ) -> None:
        f, b, starts, arrays = self._f, self._f.b, range(0, self.group_size, _LANES), self._pass.arrays
        # Scales come first: the slow reduction behind them then overlaps the rest of the arithmetic.
        scales = {operand: vectors[0](node) for operand, node in arrays.items() if operand.scope == Scope.BLOCK}
        for start, vector in zip(starts, vectors, strict=True):
            if self._prefetches:
                self._prefetch(here, start)
            for reduction, running in zip(self._pass.reductions, self._running, strict=True):
                left = broadcast(b, b.trunc(b.sub(remaining, I64(start)), I32), _LANES)
                combined = combine(b, reduction.op, b.load(running), vector(reduction.of))
                b.store(b.select(b.icmp_signed("<", _LANE_NUMBERS, left), combined, b.load(running)), running)
            for operand, result in [(o, vector(node)) for o, node in arrays.items() if o not in scales]:
                f.store(address(operand, start), result)
        for operand, scale in scales.items():
            f.store(here[operand], scale)

    def _prefetch(self, here: dict[Operand, Register], start: int) -> None:
        """Ask for the cache lines of a later vector. The hardware's own prefetcher starts afresh at every page."""
        f, sizes = self._f, {o: ITEM_SIZES[o.dtype] for o in self.operands if o.scope == Scope.ELEMENT}
        for operand, size in sizes.items():
            distance = (_NARROW_LEAD_BYTES if min(sizes.values()) < 4 else _LEAD_BYTES) // sum(sizes.values())
            for offset in range(start * size, (start + _LANES) * size):
                if offset % CACHE_LINE == 0:
                    f.prefetch(f.offset(here[operand], offset + distance * size, 1), operand in self._pass.stores)
