"""The optimizers inside JAX's transformations and optax's combinators."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy_front.problem import GRADIENTS, THETA, assert_same_path, portable
from optax_front.driver import from_case, scan
from table import EACH_CLASS, RISING, over

import nesterov.optax
from nesterov.optax import adam, nadam, rmsprop, sgd

PARAMS = {"w": THETA.astype("float32"), "b": THETA[0].astype("float32")}
GRADS = {"w": GRADIENTS[:8].astype("float32"), "b": GRADIENTS[:8, 0].astype("float32")}


def assert_same_trees(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: assert_same_path(a, b, tolerance), actual, expected)


def types(tree):
    return jax.tree.map(lambda x: (x.dtype, x.shape, x.weak_type), tree)


@over(EACH_CLASS)
@pytest.mark.parametrize("x64", [False, True])
def test_state_keeps_its_types_whatever_the_gradients_are(case, x64):
    dtypes = ["bfloat16", "float16", "float32"]
    with jax.enable_x64(x64):
        transform = from_case(portable(case), 0.1)
        params = [jnp.ones(2, dtype) for dtype in dtypes]
        state = jax.eval_shape(transform.init, params)
        for grads in (params, [jnp.ones(2, float)] * 3):
            updates, new_state = jax.eval_shape(transform.update, grads, state, params)
            assert types(new_state) == types(state)
            assert [update.dtype for update in updates] == [grad.dtype for grad in grads]


def test_mu_dtype_and_accumulator_dtype_are_kept():
    for transform, field in [(nadam(0.1, mu_dtype=jnp.bfloat16), "mu"), (sgd(0.1, 0.9, False, "bfloat16"), "trace")]:
        state, _ = scan(transform, PARAMS, GRADS)
        assert optax.tree.get(state, field)["w"].dtype == jnp.bfloat16


def test_a_second_moment_beside_bfloat16_weights_decays():
    transform, weight = adam(0.1), jnp.ones(1, "bfloat16")
    state = transform.init(weight)
    state = optax.tree.set(state, nu=optax.tree.get(state, "nu") + 1)
    state, _ = scan(transform, weight, jnp.zeros((1000, 1), "bfloat16"), state)
    assert optax.tree.get(state, "nu").item() == pytest.approx(0.999**1000, rel=1e-3)


def test_vmap_sweeps_hyperparameters():
    def final(lr, b1):
        return scan(nadam(lr, b1, variant="keras"), PARAMS, GRADS)[1]["w"][-1]

    swept = jax.jit(jax.vmap(final))(jnp.array([0.01, 0.1]), jnp.array([0.5, 0.9]))
    assert_same_path(swept, [final(0.01, 0.5), final(0.1, 0.9)], 1e-5)


def test_eps_root_lets_gradients_through_a_zero_second_moment():
    def update(g, library):
        transform = library.nadam(0.1, eps_root=1e-4)
        return transform.update(g, transform.init(g))[0]

    assert_same_path(*[jax.jit(jax.grad(update), static_argnums=1)(0.0, lib) for lib in (nesterov.optax, optax)], 1e-4)


WRAPPERS = {
    "chain": lambda lib: optax.chain(optax.clip_by_global_norm(1.0), lib.nadam(0.1), optax.ema(0.5)),
    "masked": lambda lib: optax.masked(lib.nadam(0.1), {"w": True, "b": False}),
    "partition": lambda lib: optax.partition({0: lib.nadamw(0.1), 1: lib.sgd(0.1, 0.9)}, {"w": 0, "b": 1}),
    "MultiSteps": lambda lib: optax.MultiSteps(lib.nadam(0.1), 2),
    "apply_if_finite": lambda lib: optax.apply_if_finite(lib.rmsprop(0.1), 3),
    "inject": lambda lib: optax.inject_hyperparams(lib.nadamw)(0.1, b1=optax.linear_schedule(0.5, 0.9, 8)),
    "inject sgd": lambda lib: optax.inject_hyperparams(lib.sgd)(optax.cosine_decay_schedule(0.1, 8), 0.9, True),
    "inject rmsprop": lambda lib: optax.inject_hyperparams(lib.rmsprop)(0.01, momentum=0.5),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_combines_as_optax_does(wrapper):
    assert_same_trees(*[scan(WRAPPERS[wrapper](library), PARAMS, GRADS) for library in (nesterov.optax, optax)])


def test_a_momentum_schedule_is_a_static_argument_of_inject_hyperparams():
    options = {"learning_rate": 0.1, "variant": "paper", "momentum_schedule": RISING}
    injected = optax.inject_hyperparams(nadam, static_args="momentum_schedule")(**options)
    assert_same_trees(scan(injected, PARAMS, GRADS)[1], scan(nadam(**options), PARAMS, GRADS)[1])
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(nadam)(**options).init(PARAMS)


def test_tree_map_params_finds_the_moments():
    transform = nadam(0.1, variant="paper")
    marked = optax.tree_map_params(transform, lambda _: "moment", transform.init(PARAMS))[0]
    assert marked.mu == marked.nu == {"w": "moment", "b": "moment"}
    assert marked.mu_product == 1


def test_a_missing_gradient_leaves_its_moments():
    transform = nadam(0.1)
    state, _ = scan(transform, PARAMS, GRADS)
    updates, new_state = transform.update({"w": PARAMS["w"], "b": None}, state)
    assert updates["b"] is None
    np.testing.assert_array_equal(new_state[0].mu["b"], state[0].mu["b"])


def test_complex_weights():
    params, grads = (jax.tree.map(lambda x: x * (1 + 2j), tree) for tree in (PARAMS, GRADS))
    for wrap in (lambda lib: lib.sgd(0.1, 0.9), lambda lib: optax.contrib.split_real_and_imaginary(lib.adam(0.1))):
        assert_same_trees(*[scan(wrap(library), params, grads)[1] for library in (nesterov.optax, optax)])
    with pytest.raises(TypeError, match="split_real_and_imaginary"):
        scan(adam(0.1), params, grads)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nadam(0.1, variant="flux"), "unknown variant"),
        (lambda: sgd(0.1, variant="flux"), "unknown variant"),
        (lambda: nadam(0.1, b2=1.0), "b2"),
        (lambda: rmsprop(0.1, decay=1.0, bias_correction=True), r"decay\^t"),
        (lambda: rmsprop(0.1, momentum=0.9, variant="paper"), "no momentum"),
        (lambda: adam(0.1).update(jnp.ones(1), adam(0.1).init(jnp.ones(3))), "shape"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_state_and_updates_stay_sharded_without_communication():
    script = """
import jax, numpy as np
from nesterov.optax import nadam
transform, whole = nadam(0.1, variant="paper"), np.arange(8, dtype="float32").reshape(4, 2)
expected, _ = transform.update(whole, transform.init(whole))
for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",), (axis_type,)), jax.P("x", None))
    weight = jax.device_put(whole, sharding)
    step = jax.jit(transform.update).lower(weight, transform.init(weight)).compile()
    update, (state, _) = step(weight, transform.init(weight))
    assert all(array.sharding.is_equivalent_to(sharding, 2) for array in (update, state.mu, state.nu))
    assert "all-" not in step.as_text()
    np.testing.assert_allclose(update, expected, rtol=1e-5)
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
