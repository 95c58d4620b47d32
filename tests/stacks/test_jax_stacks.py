"""Narrow state and 16-bit parameters under Flax and Orbax, on four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState

from nesterov.optax import nadamw, stochastic_rounding

jax.config.update("jax_num_cpu_devices", 4)
INPUTS = np.random.default_rng(0).normal(size=(16, 256)).astype("float32")
NARROW = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


def optimizer_in(state_dtype):
    clipped = optax.chain(optax.clip_by_global_norm(1.0), nadamw(1e-3, state_dtype=state_dtype))
    return stochastic_rounding(clipped)


def assert_equal_trees(one, other):
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and np.array_equal(a, b), one, other))


@NARROW
def test_nnx_trains_and_orbax_resumes(state_dtype, tmp_path):
    def start():
        first = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        model = nnx.Linear(256, 128, param_dtype=jnp.bfloat16, kernel_init=first, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optimizer_in(state_dtype), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(INPUTS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    with jax.set_mesh(jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))):
        one, other = start(), start()
        losses = [step(*one) for _ in range(10)]
        with ocp.StandardCheckpointer() as saver:
            saver.save(tmp_path / "state", nnx.state(one))
            saver.wait_until_finished()
            nnx.update(other, saver.restore(tmp_path / "state", nnx.state(other)))
        assert step(*one) == step(*other) < 0.8 * losses[0]
        assert_equal_trees(nnx.state(one), nnx.state(other))
    assert one[0].kernel.dtype == jnp.bfloat16


@NARROW
def test_a_partitioned_train_state_of_linen(state_dtype):
    first = linen.with_partitioning(linen.initializers.lecun_normal(), ("data", "model"))
    model = linen.Dense(128, param_dtype=jnp.bfloat16, kernel_init=first)
    optimizer = optimizer_in(state_dtype)

    def start():
        return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), INPUTS), tx=optimizer)

    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: (model.apply(p, INPUTS) ** 2).mean())(state.params))

    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        shardings = linen.get_sharding(jax.eval_shape(start), mesh)
        sharded_step = jax.jit(step, in_shardings=(shardings,), out_shardings=shardings)
        state = sharded_step(jax.jit(start, out_shardings=shardings)())
        restored = serialization.from_bytes(state, serialization.to_bytes(state))
        assert_equal_trees(sharded_step(restored), sharded_step(state))
    moments = [leaf for leaf in jax.tree.leaves(state.opt_state) if leaf.shape == (256, 128)]
    assert [leaf.addressable_shards[0].data.shape for leaf in moments] == [(128, 64)] * 2


@NARROW
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("split", [("x", None), (None, "x")])
def test_sharding_changes_no_bit_and_gathers_nothing(state_dtype, axis_type, split):
    optimizer = stochastic_rounding(nadamw(1e-2, state_dtype=state_dtype))

    @jax.jit
    def run(params):
        state = optimizer.init(params)
        for _ in range(2):
            updates, state = optimizer.update(params, state, params)
            params = optax.apply_updates(params, updates)
        return params, state

    whole = jnp.tile(INPUTS, (2, 1)).astype(jnp.bfloat16)
    expected = run(whole)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        params = jax.device_put(whole, jax.P(*split))
        found, compiled = run(params), run.lower(params).compile().as_text()
    assert_equal_trees(found, expected)
    assert "all-gather" not in compiled
    assert all(leaf.sharding == params.sharding for leaf in jax.tree.leaves(found) if leaf.shape == whole.shape)
