"""The table through which one kernel call reaches any number of tensors."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .nodes import Operand, Scope

CHUNK = 8192
"""Elements in one unit of work. It does not depend on the thread count, so neither do sums."""

LENGTH = Operand("local length", "int64", Scope.NUMBER)
SETTINGS_AT = Operand("settings at", "int64", Scope.NUMBER)  # the first cell of the settings of the tensor's group


def rows_for(operands: Sequence[Operand]) -> list[Operand]:
    return [*(operand for operand in operands if operand.scope != Scope.SETTING), LENGTH, SETTINGS_AT]


def settings_of(operands: Sequence[Operand]) -> list[Operand]:
    return [operand for operand in operands if operand.scope == Scope.SETTING]


class Table:
    """8-byte cells: a row for each operand with a column for each tensor, and then the settings of each group.

    A cell holds an address, or for `Scope.NUMBER` and `Scope.SETTING` the value itself. The caller vouches for
    the addresses. After a backward pass NumPy's code is out of the cache, so cells are written with `struct`.
    """

    def __init__(self, operands: Sequence[Operand], lengths: Sequence[int], groups: Sequence[int]) -> None:
        """`groups` gives each tensor's group, counted from 0."""
        rows, settings = rows_for(operands), len(settings_of(operands))
        self.columns, self.lengths = len(lengths), tuple(lengths)
        self._rows = {operand.name: (place, operand) for place, operand in enumerate(rows)}
        first_setting, all_settings = len(rows) * self.columns, settings * (max(groups) + 1)
        self.cells = np.zeros(first_setting + all_settings, np.int64)
        self._memory = self.cells.data
        self.write_settings = self._packer(first_setting, all_settings, "d")
        """Takes the settings of one group after another."""
        self.writer(LENGTH.name, SETTINGS_AT.name)(*lengths, *[first_setting + settings * group for group in groups])

    def writer(self, *names: str) -> Callable[..., None]:
        """A function that takes the cells of these consecutive rows, one row after another."""
        place, operand = self._rows[names[0]]
        return self._packer(place * self.columns, len(names) * self.columns, _code_of(operand))

    def cell(self, name: str, column: int) -> Any:
        """One cell, as a sequence of one number."""
        place, operand = self._rows[name]
        return self.cells[place * self.columns + column :][:1].view(_code_of(operand)).data

    def _packer(self, first: int, count: int, code: str) -> Callable[..., None]:
        return partial(struct.Struct(f"{count}{code}").pack_into, self._memory, 8 * first)

    def __setitem__(self, name: str, values: Sequence[Any]) -> None:
        self.writer(name)(*values)


def _code_of(operand: Operand) -> str:
    return "d" if operand.scope == Scope.NUMBER and operand.dtype == "float64" else "q"


class Chunks(NamedTuple):
    places: NDArray[np.int64]  # the column and the first element of each
    firsts: NDArray[np.int64]  # each tensor's first chunk
    counts: NDArray[np.int64]  # an empty tensor has one too, so that its reductions have a value


@lru_cache(64)
def chunks_of(lengths: tuple[int, ...]) -> Chunks:
    counts = np.maximum(1, -(-np.array(lengths, np.int64) // CHUNK))
    firsts = np.cumsum(counts) - counts
    columns = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(columns)) - firsts[columns]) * CHUNK
    return Chunks(np.stack([columns, starts], axis=1).astype(np.int64), firsts, counts)
