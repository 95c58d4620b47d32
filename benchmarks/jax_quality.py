"""The loss that each way of storing reaches in JAX: python benchmarks/jax_quality.py

The model predicts a character of tiny Shakespeare from the eight before it.
"""

import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import races  # noqa: F401  (it makes the examples importable)
from shakespeare import characters, text

from nesterov.optax import adamw, stochastic_rounding

CONTEXT, EMBEDDING, WIDTH, BATCH, STEPS, SEEDS = 8, 32, 256, 128, 6000, 3
RATE = optax.cosine_decay_schedule(1e-3, STEPS)
MODES = {
    "float32": ("float32", adamw(RATE)),
    "float32, 8-bit state": ("float32", adamw(RATE, state_dtype="int8")),
    "bfloat16, optax": ("bfloat16", optax.adamw(RATE)),
    "bfloat16, stochastic_rounding, bfloat16 state": (
        "bfloat16",
        stochastic_rounding(adamw(RATE, state_dtype="bfloat16")),
    ),
    "bfloat16, stochastic_rounding, 8-bit state": ("bfloat16", stochastic_rounding(adamw(RATE, state_dtype="int8"))),
}
WINDOWS = np.lib.stride_tricks.sliding_window_view(text.numpy().astype("int32"), CONTEXT + 1)
TRAIN, VALIDATION = WINDOWS[:-100_000], WINDOWS[-100_000::5]


def loss(params, windows):
    """In float32 whatever is stored, so that only the optimizers differ."""
    table, *layers, head = (param.astype("float32") for param in params)
    states = table[windows[:, :-1]].reshape(len(windows), -1)
    for layer in layers:
        states = jax.nn.gelu(states @ layer)
    return optax.softmax_cross_entropy_with_integer_labels(states @ head, windows[:, -1]).mean()


@partial(jax.jit, static_argnums=0)
def train(optimizer, params, batches):
    def step(carry, batch):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0]


def run(dtype, optimizer, seed):
    random = np.random.default_rng(seed)
    shapes = [(CONTEXT * EMBEDDING, WIDTH), (WIDTH, WIDTH), (WIDTH, len(characters))]
    params = [random.normal(size=(len(characters), EMBEDDING)), *(random.normal(0, s[0] ** -0.5, s) for s in shapes)]
    batches = TRAIN[random.integers(len(TRAIN), size=(STEPS, BATCH))]
    params, state = train(optimizer, [jnp.asarray(param, dtype) for param in params], batches)
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    return float(loss(params, VALIDATION)), state_bytes / sum(param.size for param in params)


if __name__ == "__main__":
    print("| Mode | Validation loss | Range over seeds | Bytes of state a weight |\n|---|---|---|---|")
    for name, mode in MODES.items():
        losses, sizes = zip(*(run(*mode, seed) for seed in range(SEEDS)), strict=True)
        print(f"| {name} | {statistics.mean(losses):.4f} | {min(losses):.4f} to {max(losses):.4f} | {sizes[0]:.2f} |")
