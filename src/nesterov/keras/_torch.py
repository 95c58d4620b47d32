"""The operations of a rule in torch, for the steps that the fused kernel cannot take."""

import math
from typing import Any

import keras
import torch
from torch import Tensor

from nesterov.kernels.evaluation import Library, like_numpy
from nesterov.kernels.plain.operations import ON_TENSORS, largest


def _cast(x: Any, dtype: str) -> Tensor:
    if not isinstance(x, Tensor):
        return keras.ops.convert_to_tensor(x.item(), _widest(dtype, keras.ops.zeros(())))  # type: ignore[no-any-return]
    return x.to(getattr(torch, _widest(dtype, x)))


def _widest(dtype: str, beside: Tensor) -> str:
    return "float32" if dtype == "float64" and beside.device.type == "mps" else dtype


TORCH = Library(
    {
        **like_numpy(torch),
        "sign": ON_TENSORS["sign"],
        "max": largest,
        "spread": lambda value, like: value.expand(like.shape),
        "bitcast": lambda x, dtype: x.view(getattr(torch, dtype)),
        "index": lambda shape: keras.ops.arange(math.prod(shape), dtype="int32").reshape(shape),
    },
    _cast,
)
