"""`state_dtype`, `stochastic_rounding`, and hyperparameters that `inject_hyperparams` has rounded."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax_front.driver import from_case, scan
from table import EACH_CLASS, case, over

import nesterov.numpy
import nesterov.optax
from nesterov.optax import adam, adamw, from_rule, rmsprop, schedule_free_adamw, sgd, stochastic_rounding
from nesterov.rules import Moment, rule

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(40, 128)).astype("float32")
GRADS = (RANDOM.normal(size=(30, 40, 128)) + 0.5).astype("float32")


def distance(ours, exact):
    return np.linalg.norm(np.float32(ours) - exact) / np.linalg.norm(exact - WEIGHT)


@over([*EACH_CLASS, case("RMSprop", momentum=0.9, variant="optax")])
@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.01), ("int8", 0.12)])
def test_narrow_state_follows_float32(case, state_dtype, tolerance):
    options = {**case.options, "alpha": 0.9} if case.name == "RMSprop" else case.options
    exact, narrow = (replace(case, options={**options, "state_dtype": each}) for each in (None, state_dtype))
    state, path = scan(from_case(narrow, 0.01), WEIGHT, GRADS)
    assert 0 < distance(path[-1], scan(from_case(exact, 0.01), WEIGHT, GRADS)[1][-1]) < tolerance
    moments = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == WEIGHT.shape]
    assert {leaf.dtype.itemsize for leaf in moments} == {jnp.dtype(state_dtype).itemsize}


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_rows_of_128_have_the_bits_of_the_cpu_kernel(state_dtype):
    optimizer = nesterov.numpy.Adam(WEIGHT.copy(), 0.01, state_dtype=state_dtype)
    for grad in GRADS[:3]:
        optimizer.step(grad)
    kept = scan(adam(0.01, state_dtype=state_dtype), WEIGHT, GRADS[:3])[0][0].kept
    for name in ("exp_avg", "exp_avg_sq"):
        theirs = optimizer.state_dict()[f"0.{name}"]
        assert (np.asarray(kept[name]).view(theirs.dtype) == theirs).mean() > 0.99


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ((768, 3072), 2.02),
        ((50257, 8), 2.01),
        ((3, 3, 64, 64), 2.01),
        ((4099,), 2.01),
        ((128, 128), 2.07),
        ((10**5,), 4.01),
    ],
)
def test_bytes_of_state(shape, most):
    state = jax.eval_shape(adam(0.1, state_dtype="int8").init, jax.ShapeDtypeStruct(shape, "bfloat16"))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / np.prod(shape) <= most


def test_a_second_moment_decays_and_a_blown_up_element_spares_its_line():
    grads = np.zeros((1000, 32, 128), "float32")
    grads[0], grads[5, 0, 0] = 1, np.nan
    state, path = scan(adam(1e-3, state_dtype="int8"), WEIGHT[:32], grads)
    assert np.isnan(path[-1]).sum() == 1
    kept = state[0].kept
    codes = np.asarray(kept["exp_avg_sq"], "float64")
    values = (2 ** (1 + codes // 8) * (1 + codes % 8 / 8) - 2) * kept["exp_avg_sq_scale"]["0"]
    assert values.mean() == pytest.approx(1e-3 * 0.999**999, rel=0.02)


@rule(total=Moment(signed=False, start=4.0))
def from_four(xp, weight, grad, state, t, *, lr=1.0):
    state.total += grad**2
    return lr * grad / xp.sqrt(state.total)


def test_first_values_masks_and_missing_gradients():
    params = {"frozen": WEIGHT, "none": None, "small": WEIGHT[0], "trained": WEIGHT}
    grads = {"frozen": None, "none": None, "small": np.ones(128), "trained": np.ones_like(WEIGHT)}
    for optimizer, expected in [
        (from_rule(from_four)(state_dtype=jnp.int8), 5**-0.5),
        (rmsprop(1.0, 0.5, initial_scale=7.0, state_dtype="int8"), 0.5),
    ]:
        state = optimizer.init(params)
        updates, new = optimizer.update(grads, state, params)
        assert jax.tree.structure(new) == jax.tree.structure(state)
        np.testing.assert_allclose(np.vstack([updates["small"], updates["trained"]]), -expected, rtol=1e-3)
        marked = optax.tree_map_params(optimizer, lambda _: "like a parameter", state)
        assert "like a parameter" in jax.tree.leaves(marked)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_and_decay_move_16_bit_parameters_without_bias(dtype):
    params, grads = jnp.ones((40, 128), dtype), jnp.zeros((1000, 40, 128), dtype)
    assert (scan(optax.adamw(1e-3, eps=1e-4, weight_decay=0.1), params, grads)[1][-1] == 1).all()
    last = scan(stochastic_rounding(adamw(1e-3, weight_decay=0.1, state_dtype="int8")), params, grads)[1][-1]
    assert last.dtype == dtype
    assert np.float32(last).mean() == pytest.approx(0.9999**1000, abs=1e-3)


def test_rounding_leaves_wide_and_infinite_parameters_alone():
    params = {"wide": jnp.float32([1, 2]), "masked": jnp.bfloat16([-np.inf, 0])}
    grads = jax.tree.map(lambda param: jnp.ones((3, 2), param.dtype), params)
    ours, plain = (scan(wrap(sgd(0.25)), params, grads)[1] for wrap in (stochastic_rounding, optax.chain))
    assert jax.tree.all(jax.tree.map(np.array_equal, ours, plain))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["adam", "nadamw", "adamax", "ademamix", "rmsprop"])
def test_injected_hyperparameters_beside_16_bit_parameters(name, dtype):
    make, params = getattr(nesterov.optax, name), jnp.zeros(2, dtype)
    grads, options = jnp.asarray([[1, 0]] * 20, dtype), {"decay": 0.999} if name == "rmsprop" else {}
    injected = optax.inject_hyperparams(make)(2.0**-7, **options)
    with pytest.warns(UserWarning, match="hyperparam_dtype"):
        path = jax.jit(lambda: scan(injected, params, grads)[1])()
    np.testing.assert_allclose(
        np.float32(path), np.float32(scan(make(2.0**-7, **options), params, grads)[1]), rtol=0.03
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: adam(0.1, state_dtype="float16"), "state_dtype must be"),
        (lambda: adam(0.1, mu_dtype="bfloat16", state_dtype="int8"), "mu_dtype"),
        (lambda: sgd(0.1, state_dtype="int8"), "no state"),
        (lambda: rmsprop(0.1, centered=True, state_dtype="int8"), "too coarse"),
        (lambda: stochastic_rounding(schedule_free_adamw()).init(jnp.ones(1, "bfloat16")), "bfloat16"),
        (lambda: stochastic_rounding(sgd(0.1)).update(1.0, None), "params"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.parametrize("make", [adam, from_rule(from_four)])
def test_state_of_another_format_is_refused(make):
    for saved, chosen in [("int8", "bfloat16"), ("bfloat16", "int8"), ("int8", None), (None, "int8")]:
        with pytest.raises(ValueError, match="another state_dtype"):
            make(0.1, state_dtype=chosen).update(WEIGHT, make(0.1, state_dtype=saved).init(WEIGHT))
