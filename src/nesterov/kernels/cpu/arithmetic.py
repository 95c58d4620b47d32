"""Translates nodes into LLVM instructions on whole vectors."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from ..nodes import ITEM_SIZES, Node, Scope, in_order
from .builder import I32, Register, call

TYPES = {
    **{"float64": ir.DoubleType(), "float32": ir.FloatType(), "float16": ir.HalfType()},
    **{name: ir.IntType(8 * size) for name, size in ITEM_SIZES.items() if "int" in name},
    "bfloat16": ir.IntType(16),  # only ever bitcast
    "bool": ir.IntType(1),
}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER_OPS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "shl": "shl", "shr": "ashr"},
    **{"and": "and_", "or": "or_", "xor": "xor"},
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTRINSICS = {"abs": "fabs", **{name: name for name in ("sqrt", "floor", "pow", "exp", "log", "tanh")}}


class Arithmetic:
    """Emits each node once. `known` holds values already emitted, and `load` gives those that read memory or
    other lanes.

    Of fast-math only fused multiply-add is allowed. The rest would lose NaN and infinity.
    """

    def __init__(self, builder: Any, lanes: int, known: dict[Node, Register], load: Callable[[Node], Register]):
        self._builder, self._lanes, self._known, self._load = builder, lanes, dict(known), load

    def __call__(self, root: Node) -> Register:
        if root not in self._known:
            for node in in_order([root], lambda each: each not in self._known and not _is_loaded(each)):
                if node not in self._known:
                    self._known[node] = self._emit(node)
        return self._known[root]

    def _emit(self, node: Node) -> Register:
        builder = self._builder
        if node.op == "constant":
            return TYPES[node.dtype](node.detail)
        if _is_loaded(node):
            return self._load(node)
        if node.scope == Scope.ELEMENT and (shuffled := self._as_shuffle(node)):
            return shuffled
        args = [self._known[arg] for arg in node.args]
        if node.scope == Scope.ELEMENT:
            args = [broadcast(builder, arg, self._lanes) for arg in args]
        source = node.args[-1].dtype
        floating = source.startswith("float")
        match node.op:
            case "spread":
                return args[0]
            case "astype":
                return convert(builder, args[0], source, node.dtype)
            case "bitcast":
                return builder.bitcast(args[0], _shaped_like(args[0], node.dtype))
            case "where":
                return builder.select(*args)
            case op if op in _COMPARISONS:
                on_floats = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
                return (on_floats if floating else builder.icmp_signed)(_COMPARISONS[op], *args)
            case op if op in _INTRINSICS:
                return intrinsic(builder, _INTRINSICS[op], args[0].type, *args)
            case op if floating:
                # Counters are rounded exactly as torch rounds them.
                return getattr(builder, _FLOAT_OPS[op])(*args, flags=["contract"] * (node.scope == Scope.ELEMENT))
            case op:
                return getattr(builder, _INTEGER_OPS[op])(*args)

    def _as_shuffle(self, node: Node) -> Register | None:
        """To and from bfloat16 is a shift and a resize. LLVM does not see that one shuffle does both."""
        builder, lanes, inner = self._builder, self._lanes, node.args[0]
        if _shifts_by_16(node, "shl") and inner.op == "astype" and inner.args[0].dtype == "int16":
            zero_then_value = [lane for value in range(lanes) for lane in (lanes, value)]
            halves = _shuffle(builder, self._known[inner.args[0]], zero_then_value)
            return builder.bitcast(halves, ir.VectorType(I32, lanes))
        if (node.op, node.dtype) == ("astype", "int16") and _shifts_by_16(inner, "shr"):
            halves = builder.bitcast(self._known[inner.args[0]], ir.VectorType(TYPES["int16"], 2 * lanes))
            return _shuffle(builder, halves, range(1, 2 * lanes, 2))
        return None


def _is_loaded(node: Node) -> bool:
    return not node.args or node.op == "block_max" or is_ramp(node)


def _shifts_by_16(node: Node, op: str) -> bool:
    return node.op == op and node.args[1].detail == 16


def is_ramp(node: Node) -> bool:
    """Whether this is the index times a per-tensor number, which takes only an addition per vector."""
    return node.op == "mul" and node.args[0].op == "index" and not node.args[1].varies


def _shuffle(builder: Any, vector: Register, lanes: Sequence[int]) -> Register:
    """The given lanes of a vector. A lane past its end is zero."""
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(builder: Any, value: Register, lanes: int) -> Register:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    first_lane = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first_lane, empty, ir.VectorType(I32, lanes)(None))


def convert(builder: Any, value: Register, source: str, target: str) -> Register:
    widens = ITEM_SIZES[target] > ITEM_SIZES[source]
    match "float" in source, "float" in target:
        case True, True:
            op = "fpext" if widens else "fptrunc"
        case True, False:
            op = "fptosi"
        case False, True:
            op = "sitofp"
        case _:
            op = ("zext" if source == "uint8" else "sext") if widens else "trunc"
    return getattr(builder, op)(value, _shaped_like(value, target))


def max_lanes(builder: Any, vectors: Sequence[Register]) -> Register:
    """The largest of all the integers."""
    largest = reduce(lambda a, b: intrinsic(builder, "smax", a.type, a, b), vectors)
    return intrinsic(builder, "vector.reduce.smax", largest.type.element, largest)


def combine(builder: Any, op: str, a: Register, b: Register) -> Register:
    """One step of a reduction."""
    return builder.fadd(a, b, flags=["contract"]) if op == "sum" else intrinsic(builder, "maximum", a.type, a, b)


def combine_lanes(builder: Any, op: str, vector: Register) -> Register:
    """Reduce by halves, which is quick and has one order on every processor."""
    lanes = vector.type.count
    while lanes := lanes // 2:
        vector = combine(builder, op, *[_shuffle(builder, vector, range(at, at + lanes)) for at in (0, lanes)])
    return builder.extract_element(vector, I32(0))


def _shaped_like(value: Register, dtype: str) -> Any:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(TYPES[dtype], value.type.count) if is_vector else TYPES[dtype]


def intrinsic(builder: Any, name: str, returns: Any, *args: Register) -> Register:
    kind = args[0].type
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    return call(builder, f"llvm.{name}.{suffix}", returns, *args)
