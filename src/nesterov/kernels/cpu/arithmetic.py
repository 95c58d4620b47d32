"""Translates a graph's arithmetic into LLVM instructions on whole vectors."""

from collections.abc import Callable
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
    """Emits each node once. `leaves` holds the values that the caller has already emitted.

    There are no fast-math flags, so NaN survives and every processor rounds alike.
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
        if not node.args:
            return self._load(node)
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
            case "block_max":
                return _intrinsic(builder, "vector.reduce.smax", TYPES[node.dtype], args)
            case op if op in _INTRINSICS:
                return _intrinsic(builder, _INTRINSICS[op], args[0].type, args)
            case op:
                return getattr(builder, (_FLOAT_OPS if floating else _INTEGER_OPS)[op])(*args)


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


def sum_lanes(builder: Any, vector: Value) -> Value:
    """Add by halves, which is quick and has one order on every processor."""
    lanes = vector.type.count
    while lanes := lanes // 2:
        masks = [ir.VectorType(TYPES["int32"], lanes)(list(range(at, at + lanes))) for at in (0, lanes)]
        vector = builder.fadd(*[builder.shuffle_vector(vector, vector, mask) for mask in masks])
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
