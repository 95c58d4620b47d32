"""Measures the NumPy, optax and Keras front ends: python benchmarks/front_ends.py {numpy,optax,keras}

Keras runs on the back end that KERAS_BACKEND names.
"""

import argparse
import math
from functools import partial

import numpy as np

from nesterov.lab.bench import shapes, table
from nesterov.lab.bench.timing import medians, timed

RESNET18 = [size[::-1] for size in shapes.RESNET18]  # these hosts put a convolution's channels last
MODELS = {
    "6-tensor MLP": shapes.mlp(64, 96, 64, 10),
    "100 LoRA matrices": shapes.lora(100),
    "ResNet-18": RESNET18,
    "held out: transformer of width 328": shapes.transformer(328, 3, 9001, 333),
    "held out: 1,000 LoRA matrices": shapes.lora(1000, 200, 4),
}
WIDTHS = (128, 1024)  # of the perceptrons that are trained in a loop
RANDOM = np.random.default_rng(0)


def arrays(sizes, dtype="float32"):
    return [0.05 * RANDOM.standard_normal(size, dtype) for size in sizes]


def race(work, ours, peers, calls=1):
    """Each sampler's work is `calls` steps."""
    times = {name: seconds / calls for name, seconds in medians({"ours": ours, **peers}, 1.0, 9).items()}
    for name in peers:
        table.print_row(work, times["ours"], {name: times[name]})


class PlainNadam:
    """torch's Nadam as one writes it in NumPy: in place, with the scalars multiplied first."""

    def __init__(self, weights):
        self.state = [(weight, np.zeros_like(weight), np.zeros_like(weight)) for weight in weights]
        self.t, self.product = 0, 1.0

    def step(self, grads, lr=2e-3, beta=0.9, nu=0.999, eps=1e-8):
        self.t += 1
        mu, mu_next = (beta * (1 - 0.5 * 0.96 ** (0.004 * t)) for t in (self.t, self.t + 1))
        self.product *= mu
        of_m, of_g = lr * mu_next / (1 - self.product * mu_next), lr * (1 - mu) / (1 - self.product)
        for (weight, m, n), g in zip(self.state, grads, strict=True):
            m *= beta
            m += (1 - beta) * g
            n *= nu
            n += (1 - nu) * g * g
            weight -= (of_m * m + of_g * g) / (np.sqrt(n / (1 - nu**self.t)) + eps)


class PlainNesterov:
    def __init__(self, weights):
        self.state = [(weight, np.zeros_like(weight)) for weight in weights]

    def step(self, grads, lr=1e-3, momentum=0.9):
        for (weight, b), g in zip(self.state, grads, strict=True):
            b *= momentum
            b += g
            weight -= lr * (g + momentum * b)


def numpy():
    from nesterov.numpy import SGD, NAdam

    def alone(make, sizes, dtype, calls):
        step, grads = make(arrays(sizes, dtype)).step, arrays(sizes, dtype)
        return timed(lambda: [step(grads) for _ in range(calls)])

    def in_loop(make, width):
        weights = first, second = arrays([(784, width), (width, width)])
        optimizer, (x, y) = make(weights), arrays([(128, 784), (128, width)])

        def sample():
            hidden = np.tanh(x @ first)
            error = hidden @ second - y
            return timed(partial(optimizer.step, [x.T @ (error @ second.T * (1 - hidden**2)), hidden.T @ error]))()

        return sample

    rules = {"NAdam": (NAdam, PlainNadam), "Nesterov SGD": (partial(SGD, momentum=0.9, nesterov=True), PlainNesterov)}
    for rule, makers in rules.items():
        for name, sizes, dtype in [
            ("10 float64", [(10,)], "float64"),
            ("100,000 float64", [(100_000,)], "float64"),
            ("10 M float64", [(10_000_000,)], "float64"),
            ("10 M float32", [(10_000_000,)], "float32"),
            *[(name, sizes, "float32") for name, sizes in MODELS.items()],
        ]:
            calls = max(1, 1000 // sum(map(math.prod, sizes)))
            ours, plain = (alone(make, sizes, dtype, calls) for make in makers)
            race(f"{rule}, {name}", ours, {"plain NumPy": plain}, calls)
        for width in WIDTHS:
            ours, plain = (in_loop(make, width) for make in makers)
            race(f"{rule} in a loop, width {width}", ours, {"plain NumPy": plain})
    for state_dtype in ("bfloat16", "int8"):
        narrow, wide = (
            alone(partial(NAdam, state_dtype=each), [(10**7,)], "float32", 1) for each in (state_dtype, None)
        )
        race(f"NAdam, {state_dtype} state, 10 M float32", narrow, {"our float32 state": wide})


def jitted(step, state, *constants):
    """Times a function from state to state, with its buffers donated as a training loop would."""
    import jax

    step, held = jax.jit(step, donate_argnums=0), [jax.tree.map(jax.numpy.array, state)]
    constants = jax.device_put(constants)
    return timed(lambda: held.append(jax.block_until_ready(step(held.pop(), *constants))))


def optax():
    import jax
    import optax

    import nesterov.optax

    def update(transform, carry, grads):
        updates, state = transform.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def alone(transform, sizes, dtype="float32"):
        params, grads = ([array.astype(dtype) for array in arrays(sizes)] for _ in range(2))
        return jitted(partial(update, transform), (params, transform.init(params)), grads)

    def loss(params, x):
        for weight, bias in zip(params[::2], params[1::2], strict=True):
            x = jax.numpy.tanh(x @ weight.T + bias)
        return ((x - 0.5) ** 2).mean()

    def in_loop(transform, width):
        params = arrays(shapes.mlp(784, width, width, 10))
        train = lambda carry, x: update(transform, carry, jax.grad(loss)(carry[0], x))  # noqa: E731
        return jitted(train, (params, transform.init(params)), *arrays([(128, 784)]))

    def compare(work, sampler, name, **options):
        ours, theirs = (sampler(getattr(library, name)(1e-3, **options)) for library in (nesterov.optax, optax))
        race(f"{name}, {work}", ours, {"optax": theirs})

    for work, sizes in MODELS.items():
        compare(work, partial(alone, sizes=sizes), "nadam")
    for width in WIDTHS:
        compare(f"whole training step, width {width}", partial(in_loop, width=width), "nadam")
    for name, options in {"sgd": {"momentum": 0.9}, "adamw": {}, "rmsprop": {}, "adamax": {}}.items():
        compare("ResNet-18", partial(alone, sizes=RESNET18), name, **options)
    sizes = MODELS["held out: transformer of width 328"]
    for dtype, state_dtype in [
        ("float32", "bfloat16"),
        ("float32", "int8"),
        ("bfloat16", "bfloat16"),
        ("bfloat16", "int8"),
    ]:
        narrow = nesterov.optax.stochastic_rounding(nesterov.optax.adamw(1e-3, state_dtype=state_dtype))
        peer = {"optax, float32": alone(optax.adamw(1e-3), sizes)}
        race(f"adamw, {dtype} with {state_dtype} state", alone(narrow, sizes, dtype), peer)


def keras():
    import keras

    import nesterov.keras

    back_end = keras.backend.backend()

    def alone(optimizer, sizes):
        """As `model.fit` runs it on a CPU: eager on torch, jitted on JAX and as a graph on TensorFlow."""
        variables, grads = [*map(keras.Variable, arrays(sizes))], [*map(keras.ops.convert_to_tensor, arrays(sizes))]
        optimizer.build(variables)
        if back_end == "jax":
            state = [v.value for v in variables], [v.value for v in optimizer.variables]
            return jitted(lambda state, grads: optimizer.stateless_apply(state[1], grads, state[0]), state, grads)
        if back_end == "tensorflow":
            import tensorflow as tf

            return timed(partial(tf.function(lambda grads: optimizer.apply(grads, variables)), grads))
        return timed(partial(optimizer.apply, grads, variables))

    def fit(optimizer, width):
        layers = [keras.layers.Dense(units, "tanh") for units in (width, width, 10)]
        model = keras.Sequential([keras.Input((784,)), *layers])
        model.compile(optimizer, "mse")
        return timed(partial(model.fit, *arrays([(40 * 128, 784), (40 * 128, 10)]), batch_size=128, verbose=0))

    def compare(work, sampler, name, calls=1, **options):
        ours, theirs = (sampler(getattr(library, name)(**options)) for library in (nesterov.keras, keras.optimizers))
        race(f"{name}, {work}", ours, {f"Keras on {back_end}": theirs}, calls)

    for work, sizes in MODELS.items():
        compare(work, partial(alone, sizes=sizes), "Nadam")
    for width in WIDTHS:
        compare(f"whole step of fit, width {width}", partial(fit, width=width), "Nadam", calls=40)
    for name, options in {"SGD": {"momentum": 0.9}, "AdamW": {}, "RMSprop": {}, "Adamax": {}}.items():
        compare("ResNet-18", partial(alone, sizes=RESNET18), name, **options)


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (numpy, optax, keras)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("front_end", choices=suites)
    suite = suites[parser.parse_args().front_end]
    table.print_header()
    suite()
