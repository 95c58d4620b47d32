"""The operations of a rule in TensorFlow, its sparse gradients and replicas, and XLA for large steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nesterov.kernels.evaluation import OPERATORS, Library

Step: TypeAlias = Callable[[Sequence[Any]], None]

_MIN_COMPILED = 65536  # with fewer elements of state, launching XLA costs more than it saves


def library() -> Library:
    import tensorflow as tf

    same = ("sqrt", "sign", "floor", "exp", "log", "tanh", "maximum", "minimum")
    operations = {
        **OPERATORS,
        **{name: getattr(tf.math, name) for name in same},
        **{"eq": tf.equal, "ne": tf.not_equal, "where": tf.where, "sum": tf.reduce_sum, "max": tf.reduce_max},
        "finite": lambda x: tf.where(tf.math.is_inf(x), tf.zeros((), x.dtype), x),
        "spread": lambda value, like: tf.broadcast_to(value, tf.shape(like)),
        "shr": tf.bitwise.right_shift,
        "bitcast": tf.bitcast,
        "index": lambda shape: tf.reshape(tf.range(math.prod(shape)), shape),
    }
    return Library(operations, lambda x, dtype: tf.cast(tf.convert_to_tensor(x), dtype))


def is_in_graph() -> bool:
    import tensorflow as tf

    return not tf.executing_eagerly()


def compiled(step: Step, state: Sequence[Any]) -> Step:
    """On a CPU Keras leaves XLA off, which makes each operation of a rule a pass over memory."""
    import tensorflow as tf

    worthwhile = sum(math.prod(variable.shape) for variable in state) >= _MIN_COMPILED
    on_cpu = all("CPU" in variable.value.device for variable in state)
    if not (tf.inside_function() and worthwhile and on_cpu) or tf.distribute.has_strategy():
        return step
    # XLA would compile anew for each number of rows that a sparse gradient has.
    return lambda grads: tf.function(step, jit_compile=True, autograph=False)([*map(tf.convert_to_tensor, grads)])


def rows_of(gradient: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The rows of a sparse gradient, and a function that aims a tensor of their shape at the same places."""
    import tensorflow as tf

    if isinstance(gradient, tf.IndexedSlices):
        return gradient.values, lambda change: tf.IndexedSlices(change, gradient.indices)
    return gradient, None


def replicas_of(variable: Any) -> Sequence[Any]:
    import tensorflow as tf

    strategy = getattr(variable, "distribute_strategy", None) or tf.distribute.get_strategy()
    return [variable, *strategy.experimental_local_results(variable)]


def may_have_shape(gradient: Any, shape: Sequence[int]) -> bool:
    """A graph may not know the shape, and a sparse gradient may not say it."""
    import tensorflow as tf

    if isinstance(gradient, tf.IndexedSlices):
        return bool(gradient.values.shape[1:].is_compatible_with(shape[1:]))
    return bool(tf.convert_to_tensor(gradient).shape.is_compatible_with(shape))
