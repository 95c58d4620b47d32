"""How one leaf's moments are kept: as optax keeps them, or in the narrow formats of `state_dtype`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from nesterov._jax import JAX, finite
from nesterov.kernels import hosted_storage
from nesterov.kernels.buffers import MIN_QUANTIZED, Buffers
from nesterov.kernels.formula import Formula
from nesterov.kernels.storage import scale_name
from nesterov.rules import Array, Moment

OTHER_FORMAT = "the state was made with another state_dtype than this optimizer has"
_NARROW = ("bfloat16", "int8", "uint8")


def working_dtype(*arrays: Array) -> Any:
    wide = [
        dtype for dtype in map(jnp.result_type, arrays) if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 4
    ]
    return jnp.result_type(jnp.float32, *wide)


class Storage:
    """`mean_dtype` is optax's `mu_dtype`: that of the moments that 16 bits can hold, rounded to the nearest."""

    def __init__(self, formula: Formula, mean_dtype: Any, state_dtype: Any) -> None:
        if state_dtype is not None and mean_dtype is not None:
            raise ValueError("state_dtype covers all moments, so leave out mu_dtype and accumulator_dtype")
        is_named = isinstance(state_dtype, str | None)
        self._buffers = Buffers(formula, state_dtype if is_named else jnp.dtype(state_dtype).name)
        self._mean_dtype, self.moments = mean_dtype, self._buffers.moments

    def first(self, param: Array, starts: Mapping[str, Array]) -> dict[str, Array]:
        """A leaf's moments, and the scales of those that have any."""
        values = {
            name: jnp.array(finite(param), working_dtype(param))
            if moment.start == "weight"
            else jnp.full_like(param, starts.get(name, moment.start), working_dtype(param))
            for name, moment in self.moments.items()
        }
        if self._buffers.state_dtype is None:
            return {name: value.astype(self._usual_dtype(self.moments[name], param)) for name, value in values.items()}
        if jnp.iscomplexobj(param):
            raise TypeError("state_dtype needs real parameters; use optax.contrib.split_real_and_imaginary")
        return self._written(values, self._chosen_dtypes(param), None, 0)

    def _usual_dtype(self, moment: Moment, param: Array) -> Any:
        """In 16 bits, a second moment underflows or never decays."""
        if moment.signed and moment.min_bits < 32 and not moment.slow:
            return jax.dtypes.canonicalize_dtype(self._mean_dtype or jnp.result_type(param, float))
        return working_dtype(param)

    def _chosen_dtypes(self, param: Array) -> dict[str, str]:
        is_large = jnp.size(param) >= MIN_QUANTIZED
        if self._buffers.state_dtype == "int8" and is_large and hosted_storage.block_axes(jnp.shape(param)) is None:
            return dict.fromkeys(self.moments, "bfloat16")
        operands = self._buffers.beside("float32", is_large)
        arrays = {*self.moments, *map(scale_name, self.moments)}
        return {name: operand.dtype for name, operand in operands.items() if name in arrays}

    def check(self, stored: Mapping[str, Array]) -> None:
        found = {name: jnp.result_type(array).name for name, array in stored.items()}
        if self._buffers.state_dtype in _NARROW:
            fits = all(self._chosen_dtypes(stored[name]).items() <= found.items() for name in self.moments)
        else:
            fits = {*found.values()}.isdisjoint(["int8", "uint8"])
        if not fits:
            raise ValueError(OTHER_FORMAT)

    def read(self, stored: Mapping[str, Array], dtype: Any) -> dict[str, Array]:
        return {
            name: _decoded(stored[name], stored[scale_name(name)]).astype(dtype)
            if scale_name(name) in stored
            else jnp.asarray(stored[name], dtype)
            for name in self.moments
        }

    def write(self, new: Mapping[str, Array], stored: Mapping[str, Array], t: Array, ordinal: int) -> dict[str, Array]:
        """The `new` moments in the formats of the `stored` ones."""
        dtypes = {name: jnp.result_type(array).name for name, array in stored.items()}
        if self._buffers.state_dtype is None:
            return {name: jnp.asarray(value, dtypes[name]) for name, value in new.items()}
        return self._written(new, dtypes, t, ordinal)

    @staticmethod
    def _written(new: Mapping[str, Array], dtypes: Mapping[str, str], t: Array, ordinal: int) -> dict[str, Array]:
        narrow = {name: value for name, value in new.items() if dtypes[name] in _NARROW}
        wide = {
            name: jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtypes[name]))
            for name, value in new.items()
            if name not in narrow
        }
        return wide | (rounded(narrow, tuple(dtypes.items()), t, ordinal) if narrow else {})


@partial(jax.jit, inline=True)  # traced once for each shape
def _decoded(codes: Array, scales: Array) -> Array:
    stored = {"moment": codes, scale_name("moment"): scales}
    return hosted_storage.read(JAX, "moment", stored, {name: x.dtype.name for name, x in stored.items()}, "float32")


@partial(jax.jit, inline=True, static_argnames="dtypes")
def rounded(new: Mapping[str, Array], dtypes: tuple[tuple[str, str], ...], t: Array, ordinal: Array) -> Any:
    values = {name: value.astype(jnp.float32) for name, value in new.items()}
    return hosted_storage.write(JAX, values, dict(dtypes), t, jnp.int32(ordinal))
