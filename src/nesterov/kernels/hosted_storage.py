"""The stored formats on a host's own arrays. A moment is one array, or 8-bit codes and their scales."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from . import storage
from .dither import dither
from .evaluation import Evaluation, Library
from .nodes import BLOCK, Node, Operand, Scope
from .storage import scale_name
from .values import Value

_LONGEST_LINE = 2**16  # the codes' range may not span the values of a longer one
_STEP, _ORDINAL = Operand("t", "int32", Scope.SCALAR), Operand("ordinal", "int32", Scope.NUMBER)


def block_axes(shape: Sequence[int]) -> tuple[int, ...] | None:
    """The axes along which elements share a scale, or None if no choice is sound.

    A sharded array cannot be flattened without communication, so here a block is a whole line of it: the shortest
    that is at least as long as the kernels' blocks.
    """
    axes = range(len(shape))
    choices = [(axis,) for axis in reversed(axes)] + [tuple(axes[axis:]) for axis in reversed(axes)]
    lengths = {choice: math.prod(shape[axis] for axis in choice) for choice in choices}
    sound = [choice for choice, length in lengths.items() if BLOCK <= length <= _LONGEST_LINE]
    return min(sound, key=lambda choice: (len(choice), lengths[choice]), default=None)


def _operands(dtypes: Mapping[str, str]) -> tuple[Operand, ...]:
    scopes = dict.fromkeys(map(scale_name, dtypes), Scope.BLOCK)
    return tuple(Operand(name, dtype, scopes.get(name, Scope.ELEMENT)) for name, dtype in dtypes.items())


def _new(name: str) -> str:
    return f"new {name}"


@cache
def _reading(name: str, operands: tuple[Operand, ...], dtype: str) -> Node:
    value: Value = storage.read_moment(name, {operand.name: Value.of(operand) for operand in operands}, dtype)
    return value.node


@cache
def _writing(names: tuple[str, ...], operands: tuple[Operand, ...], at_random: bool) -> dict[str, Node]:
    stored = {operand.name: Value.of(operand) for operand in operands}
    new = {name: Value.of(Operand(_new(name), "float32", Scope.ELEMENT)) for name in names}
    noise = dither(Value.of(_STEP), Value.of(_ORDINAL)) if at_random else None
    written = storage.write_weight(new.pop("weight"), stored, noise) if "weight" in new else {}
    return {name: value.node for name, value in (written | storage.write_moments(new, stored, noise)).items()}


def read(library: Library, name: str, stored: Mapping[str, Any], dtypes: Mapping[str, str], dtype: str) -> Any:
    """A moment in a working dtype. `dtypes` are those of the `stored` arrays."""
    return Evaluation(_on_lines(library, None), lambda o: stored[o.name])(_reading(name, _operands(dtypes), dtype))


def write(library: Library, new: Mapping[str, Any], dtypes: Mapping[str, str], t: Any, ordinal: Any) -> dict[str, Any]:
    """Round the float32 moments of one weight, or the "weight" itself, into arrays of these dtypes.

    The step `t` and the weight's `ordinal` seed the rounding. With no step, it is to the nearest.
    """
    inputs = {_STEP.name: t, _ORDINAL.name: ordinal, **{_new(name): value for name, value in new.items()}}
    shape = tuple(next(iter(new.values())).shape)
    value = Evaluation(_on_lines(library, shape), lambda operand: inputs[operand.name])
    return {name: value(node) for name, node in _writing(tuple(new), _operands(dtypes), t is not None).items()}


def _on_lines(library: Library, shape: tuple[int, ...] | None) -> Library:
    on_lines: dict[str, Any] = {
        "index": lambda: library.operations["index"](shape),
        # These are the bits of magnitudes, which sort alike as floats. XLA's maximum of floats is much the quicker.
        "block_max": lambda x: x.view("float32").max(block_axes(x.shape), keepdims=True).view("int32"),
        "spread": lambda value, _: value,  # it broadcasts
    }
    return library._replace(operations={**library.operations, **on_lines})
