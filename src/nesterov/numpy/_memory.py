"""Where arrays lie in memory, and which of them a kernel may write."""

import weakref
from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def is_dense(array: Array) -> bool:
    """Whether the elements fill one block of memory, in the order in which `np.empty_like` would put them."""
    by_stride = np.argsort(array.strides)[::-1]
    return bool(array.transpose(by_stride).flags.c_contiguous)


def flat(dense: Array) -> Array:
    """A view of its real numbers, in the order in which they lie in memory."""
    return dense.ravel("K").view(dense.real.dtype)


def pin(array: Array) -> object:
    """While the result lives, the memory stays put: not even `resize(refcheck=False)` moves it."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return weakref.ref(array)


class Footprint:
    """The bytes that a set of weights covers. No byte may belong to two elements."""

    def __init__(self, weights: Mapping[Any, Array]) -> None:
        for key, weight in weights.items():
            if _overlaps_itself(weight):
                raise ValueError(f"elements of weight {key!r} share memory with each other; pass a copy")
        keys = sorted((key for key in weights if weights[key].size), key=lambda key: byte_bounds(weights[key]))
        bounds = [byte_bounds(weights[key]) for key in keys]
        self._starts = [start for start, _ in bounds]
        self._reach = [0, *accumulate((end for _, end in bounds), max)]
        for place, (key, (_, end)) in enumerate(zip(keys, bounds, strict=True)):
            for other in keys[place + 1 : bisect_left(self._starts, end)]:
                if np.shares_memory(weights[key], weights[other]):
                    raise ValueError(
                        f"weights {key!r} and {other!r} share memory; pass it once, with the sum of its gradients"
                    )

    def touches(self, start: int, length: int) -> bool:
        return self._reach[bisect_left(self._starts, start + length)] > start


def _overlaps_itself(array: Array) -> bool:
    if is_dense(array):
        return False
    offsets = sum(np.ix_(*[stride * np.arange(size) for size, stride in zip(array.shape, array.strides, strict=True)]))
    return bool((np.diff(np.sort(offsets, axis=None, kind="stable")) < array.itemsize).any())
