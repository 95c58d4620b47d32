"""Each way to store a weight and its state."""

from typing import NamedTuple

import pytest

from nesterov.kernels.table import CHUNK

LENGTHS = (1, 31, 129, 4 * CHUNK + 77)  # tails of a vector, of a block and of a chunk


class Format(NamedTuple):
    weights: str
    state: str | None = None
    stochastic: bool = True
    corrected: bool = False
    averaged: bool = False
    clipped: bool = False


FORMATS = {
    "float64": Format("float64"),
    "float32": Format("float32"),
    "float16": Format("float16"),
    "float16-nearest": Format("float16", stochastic=False),
    "bfloat16": Format("bfloat16"),
    "bfloat16-nearest": Format("bfloat16", stochastic=False),
    "bfloat16-state": Format("float32", "bfloat16"),
    "8-bit-state": Format("float32", "int8"),
    "corrected-nearest": Format("bfloat16", stochastic=False, corrected=True),
    "float64-averaged-clipped": Format("float64", averaged=True, clipped=True),
    "all-at-once": Format("bfloat16", "int8", corrected=True, averaged=True, clipped=True),
}
each_format = pytest.mark.parametrize("stored_as", FORMATS.values(), ids=FORMATS)
