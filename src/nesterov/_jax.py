"""The operations of a rule in JAX, for optax and for Keras's JAX back end."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov.kernels.evaluation import Library, like_numpy


def _cast(x: Any, dtype: str) -> Any:
    widest = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    return x.astype(widest)[()] if isinstance(x, np.generic | np.ndarray) and not x.ndim else jnp.asarray(x, widest)


@partial(jax.jit, inline=True)  # traced once for each shape
def finite(x: Any) -> Any:
    return jnp.where(jnp.isinf(x), 0, x)


def _spread(value: Any, like: Any) -> Any:
    return jnp.full_like(like, value)  # unlike broadcasting, this keeps the sharding


def _index(shape: tuple[int, ...]) -> Any:
    """A sum over the axes, which each device can compute for its own shard."""
    index = jnp.zeros(shape, jnp.int32)
    for axis, size in enumerate(shape):
        index = index * size + jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    return index


JAX = Library({**like_numpy(jnp), "finite": finite, "spread": _spread, "index": _index}, _cast)
