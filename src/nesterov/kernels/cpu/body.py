"""Emits the inner loop: a graph's body over consecutive groups of elements."""

from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ..graph import BLOCK, ITEM_SIZES, Graph, Node, Operand, Scope
from .arithmetic import TYPES, Arithmetic, Value, broadcast, convert, is_ramp, max_lanes, sum_lanes
from .builder import F64, I32, I64, Function

_LANES = 32  # LLVM splits a vector over as many registers as the processor needs
_CACHE_LINE = 64
_EVERY_LEVEL, _DATA_CACHE = I32(3), I32(1)
# Measured optima for the bytes in flight over all operands. A narrow one needs a longer lead to cover as many lines.
_LEAD_BYTES, _NARROW_LEAD_BYTES = 5120, 12288


def group_size(graph: Graph) -> int:
    """The elements in one round of the loop."""
    return BLOCK if graph.in_scope(Scope.BLOCK) else _LANES


def group_bytes(graph: Graph, operand: Operand) -> int:
    return ITEM_SIZES[operand.dtype] * (group_size(graph) if operand.scope == Scope.ELEMENT else 1)


def emit_body(module: Any, graph: Graph) -> Any:
    """`body(groups, first_index, coefficients, *addresses)` returns the sum of a `Scope.CHUNK` output."""
    operands = graph.in_scope(Scope.ELEMENT, Scope.BLOCK)
    f = Function(module, "body", 3 + len(operands), F64)
    f.llvm.linkage = "internal"
    f.llvm.attributes.add("noinline")
    b, (groups, first_index, coefficients, *addresses) = f.b, f.llvm.args
    leaves = {
        node: f.load(f.offset(coefficients, slot), TYPES[node.dtype]) for slot, node in enumerate(graph.coefficients, 1)
    }
    sum_dtype = next((node.dtype for o, node in graph.arrays.items() if o.scope == Scope.CHUNK), "float64")
    sums = cgutils.alloca_once_value(b, ir.VectorType(TYPES[sum_dtype], _LANES)(None))

    with f.loop(groups) as group:
        here = {o: f.offset(at, group, group_bytes(graph, o)) for o, at in zip(operands, addresses, strict=True)}
        _emit_group(f, graph, leaves, here, f.offset(first_index, group, group_size(graph)), sums)
    b.ret(sum_lanes(b, convert(b, b.load(sums), sum_dtype, "float64")))
    return f.llvm


def _emit_group(
    f: Function, graph: Graph, leaves: dict[Node, Value], here: dict[Operand, Value], first_index: Value, sums: Value
) -> None:
    """A block is several vectors. They are finished one by one, so that few registers are live at once."""
    b, starts = f.b, range(0, group_size(graph), _LANES)

    def address(operand: Operand, start: int) -> Value:
        return f.offset(here[operand], start * (operand.scope == Scope.ELEMENT), ITEM_SIZES[operand.dtype])

    @cache
    def read(operand: Operand, start: int) -> Value:
        kind = TYPES[operand.dtype]
        return f.load(address(operand, start), ir.VectorType(kind, _LANES) if operand.scope == Scope.ELEMENT else kind)

    @cache
    def block_max(node: Node) -> Value:
        return max_lanes(b, [vector(node) for vector in vectors])

    def load(start: int, node: Node) -> Value:
        if node.op == "block_max":
            return block_max(node.args[0])
        if node.op == "index" or is_ramp(node):
            slope = vectors[0](node.args[1]) if node.args else I32(1)
            first = b.mul(b.trunc(b.add(first_index, I64(start)), I32), slope)
            lanes = b.mul(ir.VectorType(I32, _LANES)(list(range(_LANES))), broadcast(b, slope, _LANES))
            return b.add(broadcast(b, first, _LANES), lanes)
        return read(node.detail, start if node.scope == Scope.ELEMENT else 0)

    vectors = [Arithmetic(b, _LANES, leaves, partial(load, start)) for start in starts]
    # Scales come first: the slow reduction behind them then overlaps the rest of the arithmetic.
    scales = {operand: vectors[0](node) for operand, node in graph.arrays.items() if operand.scope == Scope.BLOCK}
    for start, vector in zip(starts, vectors, strict=True):
        _prefetch(f, graph, here, start)
        for operand, result in [(o, vector(node)) for o, node in graph.arrays.items() if o not in scales]:
            if operand.scope == Scope.CHUNK:
                b.store(b.fadd(b.load(sums), result, flags=["contract"]), sums)
            else:
                f.store(address(operand, start), result)
    for operand, scale in scales.items():
        f.store(here[operand], scale)


def _prefetch(f: Function, graph: Graph, here: dict[Operand, Value], start: int) -> None:
    """Ask for the cache lines of a later vector. The hardware's own prefetcher starts afresh at every page."""
    sizes = {operand: ITEM_SIZES[operand.dtype] for operand in graph.in_scope(Scope.ELEMENT)}
    distance = (_NARROW_LEAD_BYTES if min(sizes.values()) < 4 else _LEAD_BYTES) // sum(sizes.values())
    for operand, size in sizes.items():
        for offset in range(start * size, (start + _LANES) * size):
            if offset % _CACHE_LINE == 0:
                ahead = f.pointer(f.offset(here[operand], offset + distance * size, 1))
                # Asking for write access also takes the line from a core that read it in the forward pass.
                f.call("llvm.prefetch.p0", ahead, I32(int(operand in graph.arrays)), _EVERY_LEVEL, _DATA_CACHE)
