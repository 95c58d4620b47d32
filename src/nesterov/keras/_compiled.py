"""The compiled steps of an optimizer, which hold its settings as constants."""

import gc
from typing import Any
from weakref import WeakSet

from ._back_end import NAME


class CompiledSteps:
    def __init__(self) -> None:
        self._is_in_jax_cache = False
        self._graphs: WeakSet[Any] = WeakSet()

    def add_current(self) -> None:
        """Call it while a step is being traced."""
        if NAME == "tensorflow":
            import tensorflow as tf

            self._graphs.add(tf.compat.v1.get_default_graph())
        else:
            self._is_in_jax_cache = True

    def discard(self, setting: str) -> None:
        """Make sure that no step runs with the present value of a setting again, or raise."""
        if self._is_in_jax_cache:
            import jax

            jax.clear_caches()  # JAX does not say which functions have traced the step
            self._is_in_jax_cache = False
        if self._graphs:
            gc.collect()  # a graph refers to itself
        if self._graphs:
            raise ValueError(
                f"a tf.function holds the present {setting}. Call model.compile again, or delete your own function, "
                "before you assign it. A number that is given as a keras.Variable can change at any time"
            )
