"""Needs TensorFlow, and KERAS_BACKEND=tensorflow. `make test-tensorflow` provides both."""

import importlib

import numpy as np
import pytest
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path, run_numpy

import nesterov.numpy
from nesterov.rules import rule

tf = pytest.importorskip("tensorflow")
keras, ours = importlib.import_module("keras"), importlib.import_module("nesterov.keras")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.mark.parametrize("use_nesterov", [False, True])
def test_variant_torch_is_the_momentum_optimizer_of_tensorflow_1(use_nesterov):
    weight, rate, path = tf.Variable(THETA), tf.Variable(0.0, dtype=tf.float64), []
    theirs = tf.compat.v1.train.MomentumOptimizer(rate, tf.constant(0.9, tf.float64), use_nesterov=use_nesterov)
    for gradient, value in zip(GRADIENTS, RATES, strict=True):
        rate.assign(value)
        theirs.apply_gradients([(tf.constant(gradient), weight)])
        path.append(weight.numpy())
    assert_same_path(run_numpy(lambda w: nesterov.numpy.SGD(w, momentum=0.9, nesterov=use_nesterov)), path, 1e-12)


@pytest.mark.parametrize(
    ("replicas", "jit_compile", "options"),
    [(1, False, {}), (1, False, {"gradient_accumulation_steps": 2}), (1, True, {}), (2, False, {})],
)
def test_a_model_large_enough_for_xla_fits_as_with_keras(replicas, jit_compile, options):
    def fitted(library):
        keras.utils.set_random_seed(0)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if replicas == 2 else tf.distribute.get_strategy()
        with strategy.scope():
            layers = [keras.layers.Embedding(10_000, 7), keras.layers.Dense(7)]
            model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
            model.compile(library.Nadam(0.05, weight_decay=0.1, **options), "mse", jit_compile=jit_compile)
        model.fit(np.arange(100) % 23, GRADIENTS[:, 1], batch_size=20, shuffle=False, verbose=0)
        return np.vstack(model.get_weights())

    assert_same_path(fitted(ours), fitted(keras.optimizers), 1e-5)


@pytest.mark.parametrize("name", ["SGD", "Nadam"])
def test_a_sparse_gradient_with_repeated_rows_counts_as_their_sum(name):
    sparse = tf.IndexedSlices(tf.constant(GRADIENTS[0, :3], tf.float32), tf.constant([1, 4, 1]), tf.constant([5, 7]))
    actual, expected = keras.Variable(THETA, dtype="float32"), keras.Variable(THETA, dtype="float32")
    getattr(ours, name)(0.1).apply([sparse], [actual])
    getattr(keras.optimizers, name)(0.1).apply([tf.convert_to_tensor(sparse)], [expected])
    assert_same_path(actual.numpy(), expected.numpy(), 1e-5)


def test_a_checkpoint_of_tensorflow_holds_all_the_state(tmp_path):
    weight, saved, loaded = tf.Variable(THETA), ours.Nadam(0.1), ours.Nadam(0.1)
    saved.apply([tf.constant(GRADIENTS[0])], [weight])
    path = tf.train.Checkpoint(optimizer=saved).save(tmp_path / "state")
    loaded.build([weight])
    tf.train.Checkpoint(optimizer=loaded).restore(path).assert_consumed()
    for actual, expected in zip(loaded.variables, saved.variables, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def test_a_rule_that_is_not_linear_gets_the_sum_of_repeated_rows():
    sparse, weight = (
        tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]), tf.constant([2, 1])),
        tf.Variable([[0.0]] * 2),
    )
    ours.from_rule(rule()(lambda xp, weight, grad, state, t: grad**2))().apply([sparse], [weight])
    np.testing.assert_array_equal(weight, [[0], [-4]])
