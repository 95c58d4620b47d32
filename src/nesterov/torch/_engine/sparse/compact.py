"""A moment that holds only the rows that have ever had a gradient, as torch's SGD does for a sparse one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nesterov._torch_compat import version_reader

_stores = WeakIdKeyDictionary()  # by the sparse tensor that shows each in the state


class Store:
    """Room for every row, in order of arrival. A page of it costs nothing until it is written."""

    def __init__(self, param: Tensor, dtype: torch.dtype) -> None:
        self._shape, self.dtype = param.shape, dtype
        self._ids, self._slots = np.zeros((2, len(param)), np.int64)
        self._values = (
            torch.from_numpy(np.zeros(param.numel() * dtype.itemsize, np.uint8)).view(dtype).view(param.shape)
        )

    def slots_for(self, ids: NDArray[np.int64], count: int) -> tuple[NDArray[np.int64], int]:
        """Each row's slot, and how many are then in use. Whatever lies past the first `count` is void."""
        slots = self._slots[ids]
        is_new = (slots >= count) | (self._ids[slots] != ids)
        new = ids[is_new]
        slots[is_new] = self._slots[new] = np.arange(count, count + len(new))
        self._ids[count : count + len(new)] = new
        return slots, count + len(new)

    def rows(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The id and the address of each."""
        return self._ids[:count], np.arange(count) * self._values[0].nbytes + self._values.data_ptr()

    def shown(self, count: int) -> Tensor:
        with torch.inference_mode(False):
            ids = torch.from_numpy(self._ids[None, :count])
            tensor = torch.sparse_coo_tensor(ids, self._values[:count], self._shape, check_invariants=False)
        _stores[tensor] = self, count, version_reader()(tensor)
        return tensor


def store_of(value: Any) -> tuple[Store, int] | None:
    """The store that a moment shows and its rows in use, unless the user has replaced or edited it."""
    store, count, version = _stores.get(value, (None, 0, 0)) if isinstance(value, Tensor) else (None, 0, 0)
    return (store, count) if store and version == version_reader()(value) else None
