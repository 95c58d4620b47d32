"""What differs between Keras's back ends. A rule runs on their own operations, as `keras.ops` may narrow float64."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from nesterov.kernels.evaluation import NUMPY, Library

from . import _tensorflow

NAME: str = keras.backend.backend()


class BackEnd(NamedTuple):
    library: Library
    is_traced: Callable[[Any], bool]  # whether a tensor belongs to a step that is being compiled
    uncompiled: Callable[[Any], Any] = lambda function: function


def _load() -> BackEnd:
    if NAME == "jax":
        import jax

        from nesterov._jax import JAX

        return BackEnd(JAX, lambda tensor: isinstance(tensor, jax.core.Tracer))
    if NAME == "torch":
        import torch

        from ._torch import TORCH

        # torch.compile calls the step as it is, since the fused kernel leaves nothing to compile.
        return BackEnd(TORCH, lambda _: False, torch.compiler.disable)
    if NAME == "tensorflow":
        return BackEnd(_tensorflow.library(), lambda _: _tensorflow.is_in_graph())
    return BackEnd(NUMPY, lambda _: False)


LIBRARY, is_traced, uncompiled = _load()


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, keras.Variable) else x


def tensor(x: Any, dtype: str) -> Any:
    """A variable or a gradient as a dense tensor."""
    if NAME == "tensorflow":
        return LIBRARY.cast(value_of(x), dtype)
    return keras.ops.convert_to_tensor(value_of(x), dtype, sparse=False)


def only_if(condition: Any, act: Callable[[], None], written: Sequence[Any]) -> None:
    """Within a compiled step, let `act` change the `written` variables only if a tensor is true."""
    if NAME == "tensorflow":
        keras.ops.cond(condition, act, lambda: None)
        return
    before = [variable.value for variable in written]
    act()  # JAX allows no assignment inside a conditional
    for variable, old in zip(written, before, strict=True):
        variable.assign(LIBRARY.operations["where"](condition, variable.value, old))


def working_dtype(dtype: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


def may_have_shape(gradient: Any, shape: Sequence[int]) -> bool:
    if NAME == "tensorflow":
        return _tensorflow.may_have_shape(value_of(gradient), shape)
    return bool(np.shape(gradient) == shape)
