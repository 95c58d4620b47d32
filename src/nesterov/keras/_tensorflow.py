"""What Keras's TensorFlow back end needs beyond `keras.ops`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Step: TypeAlias = Callable[[Sequence[Any]], None]

_MIN_COMPILED = 65536  # with fewer elements of state, launching XLA costs more than it saves


def compiled(step: Step, state: Sequence[Any]) -> Step:
    """On a CPU Keras leaves XLA off, which makes each operation of a rule a pass over memory."""
    import tensorflow as tf

    worthwhile = sum(math.prod(variable.shape) for variable in state) >= _MIN_COMPILED
    on_cpu = all("CPU" in variable.value.device for variable in state)
    if not (tf.inside_function() and worthwhile and on_cpu) or tf.distribute.has_strategy():
        return step
    # XLA would compile anew for each number of rows that a sparse gradient has.
    return lambda grads: tf.function(step, jit_compile=True, autograph=False)([*map(tf.convert_to_tensor, grads)])


def unwrap(gradient: Any, keep_sparse: bool) -> tuple[Any, Callable[[Any], Any]]:
    """A gradient as a tensor, and a function that aims a tensor of that shape at the same rows."""
    import tensorflow as tf

    if keep_sparse and isinstance(gradient, tf.IndexedSlices):
        return gradient.values, lambda change: tf.IndexedSlices(change, gradient.indices)
    return tf.convert_to_tensor(gradient), lambda change: change
