import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy_front.problem import GRADIENTS, THETA, assert_same_path
from optax_front.driver import rate, scan

import nesterov.optax

SETTINGS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("sgd", {"momentum": -0.5}),
    ("sgd", {"momentum": 0.0}),
    ("sgd", {"nesterov": True, "accumulator_dtype": "bfloat16"}),
    ("adam", {}),
    ("adam", {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 1e-2, "nesterov": True}),
    ("adamw", {"weight_decay": 0.1, "mask": {"w": True, "b": False}}),
    ("nadam", {}),
    ("nadamw", {"weight_decay": optax.linear_schedule(0.5, 0.0, 100)}),
    ("adamax", {"eps": 1e-2}),
    ("rmsprop", {}),
    ("rmsprop", {"decay": 1.0, "initial_scale": 1.0, "nesterov": True}),
    ("rmsprop", {"decay": 0.8, "eps": 1e-2, "initial_scale": 1.0, "momentum": 0.9, "nesterov": True}),
    ("rmsprop", {"eps": 1e-2, "eps_in_sqrt": False, "centered": True, "momentum": 0.5}),
    ("rmsprop", {"eps": 1e-2, "bias_correction": True}),
    ("rmsprop", {"eps": 1e-2, "bias_correction": True, "centered": True}),
]


def tree(array):
    return {"w": jnp.asarray(array), "b": jnp.asarray(array[..., 0, 0])}


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_has_the_path_and_the_state_of_optax(name, options):
    with jax.enable_x64():
        ours, theirs = (
            scan(getattr(library, name)(rate, **options), tree(THETA), tree(GRADIENTS))
            for library in (nesterov.optax, optax)
        )
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for actual, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert actual.dtype == expected.dtype
        assert_same_path(actual, expected, 1e-12)


@pytest.mark.parametrize("name", ["nadam", "rmsprop"])
def test_float32_follows_optax(name):
    ours, theirs = (scan(getattr(lib, name)(rate), tree(THETA), tree(GRADIENTS))[1] for lib in (nesterov.optax, optax))
    assert_same_path(ours["w"], theirs["w"], 5e-6)


@pytest.mark.parametrize("name", sorted({name for name, _ in SETTINGS}))
def test_takes_the_arguments_of_optax(name):
    def defaults(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    # None leaves the choice to the variant, and optax's is True.
    assert [(key, True if key == "eps_in_sqrt" else value) for key, value in defaults(nesterov.optax)] == defaults(
        optax
    )
