"""Translates nodes into lines of Triton."""

from collections.abc import Callable
from functools import partial

from .. import lowering
from ..nodes import Node, in_order, rewritten
from ..values import Value, operation, where

OPERATIONS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "shl": "{0} << {1}", "shr": "{0} >> {1}"},
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}"},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "floor", "exp", "log")},
    "where": "tl.where({0}, {1}, {2})",
    "astype": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "block_max": "tl.max({0}, axis=1, keep_dims=True)",
    "spread": "tl.broadcast({0}, {1})[0]",
}
_exp, _log = partial(operation, "exp"), partial(operation, "log")
_SPELLINGS = {"tanh": partial(lowering.tanh, exp=_exp), "pow": partial(lowering.power, exp=_exp, log=_log)}


def lowered(original: Node) -> Node:
    """A rewrite for `Pass.rewritten`."""
    if original.op == "either":  # a GPU is as quick on subnormals as on other numbers
        return original.args[0]
    if original.op == "sqrt" and original.dtype == "float32":
        return _root(Value(original.args[0])).node
    if original.op in _SPELLINGS:
        spelt: Node = _SPELLINGS[original.op](*map(Value, original.args)).node
        return rewritten([spelt], lowering.lowered)[spelt]
    return lowering.lowered(original)


def _root(x: Value) -> Value:
    """Triton's quick root takes subnormals for zero, which a tiny ε would magnify."""
    is_tiny = x < 2.0**-100
    return operation("sqrt", x * where(is_tiny, 2.0**64, 1)) * where(is_tiny, 2.0**-32, 1)  # type: ignore[no-any-return]


def type_of(dtype: str) -> str:
    return {"bfloat16": "tl.int16", "bool": "tl.int1"}.get(dtype, f"tl.{dtype}")  # bfloat16 is only ever bitcast


class Assignments:
    """Names each node once, after its arguments."""

    def __init__(self, prefix: str, names: dict[Node, str], load: Callable[[Node], str], shape: str = "[]") -> None:
        self._prefix, self._names, self._load, self._shape = prefix, dict(names), load, shape
        self.lines: list[str] = []

    def __call__(self, root: Node) -> str:
        for node in in_order([root], lambda each: each not in self._names):
            if node not in self._names:
                self._names[node] = f"{self._prefix}{len(self.lines)}"
                self.lines.append(f"{self._names[node]} = {self._expression(node)}")
        return self._names[root]

    def _expression(self, node: Node) -> str:
        if node.op == "constant":  # a bare literal would be a float32
            literal = f"float('{node.detail!r}')" if "float" in node.dtype else repr(int(node.detail))
            return f"tl.full({self._shape}, {literal}, {type_of(node.dtype)})"
        if not node.args:
            return self._load(node)
        return OPERATIONS[node.op].format(*[self._names[arg] for arg in node.args], type=type_of(node.dtype))
