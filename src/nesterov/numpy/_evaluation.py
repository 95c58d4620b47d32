"""Runs a pass with NumPy's own operations: where no kernel can be compiled, and on state outside a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nesterov.kernels import storage
from nesterov.kernels.evaluation import NUMPY, Evaluation, Library
from nesterov.kernels.graph import Pass, Program, graph_of
from nesterov.kernels.lowering import converted
from nesterov.kernels.nodes import BLOCK, Node, Operand, Scope
from nesterov.kernels.storage import Stored, scale_name
from nesterov.kernels.values import Value

from ._memory import Array, flat


def held_as(dtype: str) -> str:
    """NumPy has no bfloat16, so an array of those holds their bits."""
    return "int16" if dtype == "bfloat16" else dtype


def _on_bits(node: Node) -> Node:
    if node.op == "astype" and "bfloat16" in (node.dtype, node.args[0].dtype):
        return converted(Value(node.args[0]), node.dtype).node  # type: ignore[no-any-return]
    return node


def _library(length: int) -> Library:
    def spread(value: Any, _: Any) -> Any:
        return np.repeat(value, BLOCK)[:length] if np.ndim(value) else np.broadcast_to(value, length)

    on_blocks: dict[str, Any] = {
        "index": lambda: np.arange(length).astype(np.int32),
        "block_max": lambda x: np.maximum.reduceat(x, np.arange(0, length, BLOCK)),
        "spread": spread,
        "bitcast": lambda x, dtype: x.view(held_as(dtype)),
    }
    return Library({**NUMPY.operations, **on_blocks}, lambda x, dtype: NUMPY.cast(x, held_as(dtype)))


def evaluate(one_pass: Pass, inputs: dict[str, Any]) -> None:
    """The arrays among the `inputs` are flat, and one is the "weight". The totals of reductions are added to them."""
    value = Evaluation(_library(inputs["weight"].size), lambda operand: inputs[operand.name])
    one_pass = one_pass.rewritten(_on_bits)
    with np.errstate(all="ignore"):
        for reduction in one_pass.reductions:
            inputs[reduction.total.name] = np.float64(NUMPY.operations[reduction.op](value(reduction.of)))
        for operand, result in [(operand, np.array(value(node))) for operand, node in one_pass.stores.items()]:
            inputs[operand.name][...] = result


@dataclass(frozen=True)
class _Decode:
    name: str

    def __call__(self, stored: Stored) -> dict[str, Any]:
        return {"weight": storage.read_moment(self.name, stored, "float32")}


@dataclass(frozen=True)
class _Encode:
    name: str

    def __call__(self, stored: Stored) -> dict[str, Any]:
        return storage.write_moments({self.name: stored["weight"]}, stored, None)


def _convert(
    program: Program, floats: Array, name: str, operands: Mapping[str, Operand], state: Mapping[str, Array]
) -> None:
    own = [operands[part] for part in (name, scale_name(name)) if part in operands]
    graph = graph_of(program, (Operand("weight", "float32", Scope.ELEMENT), *own))
    evaluate(graph.passes[0], {"weight": flat(floats), **{operand.name: flat(state[operand.name]) for operand in own}})


def decoded_moment(name: str, operands: Mapping[str, Operand], state: Mapping[str, Array]) -> Array:
    if np.issubdtype(state[name].dtype, np.inexact):
        return state[name]
    floats = np.empty_like(state[name], np.float32)
    _convert(_Decode(name), floats, name, operands, state)
    return floats


def fill_moment(name: str, value: float, operands: Mapping[str, Operand], state: Mapping[str, Array]) -> None:
    if np.issubdtype(state[name].dtype, np.inexact):
        state[name][...] = value
    else:
        _convert(_Encode(name), np.full_like(state[name], value, np.float32), name, operands, state)
