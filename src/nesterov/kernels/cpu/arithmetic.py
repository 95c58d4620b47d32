"""Translates a graph's arithmetic into LLVM instructions on whole vectors."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from ..graph import ITEM_SIZES, Node, Scope

Value: TypeAlias = Any

TYPES = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),  # only ever bitcast
    "int32": ir.IntType(32),
    "int16": ir.IntType(16),
    "int8": ir.IntType(8),
    "uint8": ir.IntType(8),
}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER_OPS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "shl": "shl", "shr": "ashr"},
    **{"and": "and_", "or": "or_", "xor": "xor"},
}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "floor": "floor", "pow": "pow"}


class Arithmetic:
    """Emits each node once. `leaves` holds values already emitted, and `load` gives those that read memory or
    other lanes.

    Of fast-math only fused multiply-add is allowed. The rest would lose NaN and infinity.
    """

    def __init__(self, builder: Any, lanes: int, leaves: dict[Node, Value], load: Callable[[Node], Value]):
        self._builder, self._lanes, self._values, self._load = builder, lanes, dict(leaves), load

    def __call__(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self._emit(node)
        return self._values[node]

    def _emit(self, node: Node) -> Value:
        builder = self._builder
        if node.op == "constant":
            return TYPES[node.dtype](node.detail)
        if not node.args or node.op == "block_max" or is_ramp(node):
            return self._load(node)
        if node.scope == Scope.ELEMENT and (shuffled := self._as_shuffle(node)):
            return shuffled
        args = [self(arg) for arg in node.args]
        if node.scope == Scope.ELEMENT:
            args = [broadcast(builder, arg, self._lanes) for arg in args]
        source = node.args[-1].dtype
        floating = source.startswith("float")
        match node.op:
            case "astype":
                return convert(builder, args[0], source, node.dtype)
            case "bitcast":
                return builder.bitcast(args[0], _shaped_like(args[0], node.dtype))
            case "where":
                return builder.select(*args)
            case "isnan":
                return builder.fcmp_unordered("uno", args[0], args[0])
            case "greater":
                return (builder.fcmp_ordered if floating else builder.icmp_signed)(">", *args)
            case op if op in _INTRINSICS:
                return _intrinsic(builder, _INTRINSICS[op], args[0].type, args)
            case op if floating:
                # Counters are rounded exactly as torch rounds them.
                return getattr(builder, _FLOAT_OPS[op])(*args, flags=["contract"] * (node.scope == Scope.ELEMENT))
            case op:
                return getattr(builder, _INTEGER_OPS[op])(*args)

    def _as_shuffle(self, node: Node) -> Value | None:
        """To and from bfloat16 is a shift and a resize. LLVM does not see that one shuffle does both."""
        builder, lanes, inner = self._builder, self._lanes, node.args[0]
        if _shifts_by_16(node, "shl") and inner.op == "astype" and inner.args[0].dtype == "int16":
            zero_then_value = [lane for value in range(lanes) for lane in (lanes, value)]
            halves = _shuffle(builder, self(inner.args[0]), zero_then_value)
            return builder.bitcast(halves, ir.VectorType(TYPES["int32"], lanes))
        if (node.op, node.dtype) == ("astype", "int16") and _shifts_by_16(inner, "shr"):
            halves = builder.bitcast(self(inner.args[0]), ir.VectorType(TYPES["int16"], 2 * lanes))
            return _shuffle(builder, halves, range(1, 2 * lanes, 2))
        return None


def _shifts_by_16(node: Node, op: str) -> bool:
    return node.op == op and node.args[1].detail == 16


def is_ramp(node: Node) -> bool:
    """Whether this is the index times a per-tensor number, which takes only an addition per vector."""
    return node.op == "mul" and node.args[0].op == "index" and node.args[1].scope <= Scope.SCALAR


def _shuffle(builder: Any, vector: Value, lanes: Sequence[int]) -> Value:
    """The given lanes of a vector. A lane past its end is zero."""
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(TYPES["int32"], len(lanes))(list(lanes)))


def broadcast(builder: Any, value: Value, lanes: int) -> Value:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    first_lane = builder.insert_element(empty, value, TYPES["int32"](0))
    return builder.shuffle_vector(first_lane, empty, ir.VectorType(TYPES["int32"], lanes)(None))


def convert(builder: Any, value: Value, source: str, target: str) -> Value:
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


def max_lanes(builder: Any, vectors: Sequence[Value]) -> Value:
    largest = reduce(lambda a, b: _intrinsic(builder, "smax", a.type, [a, b]), vectors)
    return _intrinsic(builder, "vector.reduce.smax", largest.type.element, [largest])


def sum_lanes(builder: Any, vector: Value) -> Value:
    """Add by halves, which is quick and has one order on every processor."""
    lanes = vector.type.count
    while lanes := lanes // 2:
        vector = builder.fadd(*[_shuffle(builder, vector, range(at, at + lanes)) for at in (0, lanes)])
    return builder.extract_element(vector, TYPES["int32"](0))


def _shaped_like(value: Value, dtype: str) -> Any:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(TYPES[dtype], value.type.count) if is_vector else TYPES[dtype]


def _intrinsic(builder: Any, name: str, returns: Any, args: list[Value]) -> Value:
    kind = args[0].type
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}"), args)
