"""Holds on every back end. test_keras_back_ends.py and `make test-tensorflow` run it on the others."""

import keras
import numpy as np
import pytest
from numpy_front.problem import assert_same_path

import nesterov.keras
from nesterov import schedules
from nesterov.keras import Nadam

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

# No token repeats within a batch: on TensorFlow, Keras's own optimizers would square its rows one by one.
TOKENS = np.concatenate([np.random.default_rng(seed).permutation(30)[:24] for seed in range(4)]).reshape(32, 3)
TARGETS = TOKENS.sum(axis=1, keepdims=True) / 30


def compiled(optimizer, dtype=None):
    """On TensorFlow, the embedding's gradient is sparse."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(30, 4), keras.layers.Flatten(), keras.layers.Dense(1, dtype=dtype)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile(optimizer, "mse")
    return model


def fit(model):
    model.fit(TOKENS, TARGETS, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


RECIPES = {
    "schedule": lambda lib: lib.Nadam(keras.optimizers.schedules.CosineDecay(0.05, 8), global_clipnorm=0.5),
    "sparse": lambda lib: lib.SGD(0.1),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_fits_as_keras_does(recipe):
    ours, theirs = (compiled(RECIPES[recipe](library)) for library in (nesterov.keras, keras.optimizers))
    before = ours.get_weights()[0].copy()
    assert_same_path(fit(ours), fit(theirs), 1e-5)
    assert abs(ours.get_weights()[0] - before).max() > 0.01


def scaled(optimizer):
    return compiled(keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**17), "mixed_float16")


def test_loss_scaling_skips_the_steps_that_overflow():
    ours, theirs = scaled(nesterov.keras.Adam(0.05)), scaled(keras.optimizers.Adam(0.05))
    assert_same_path(fit(ours), fit(theirs), 1e-3)
    assert 0 < ours.optimizer.iterations.numpy() == theirs.optimizer.iterations.numpy() < 8


def test_under_loss_scaling_the_momentum_product_counts_the_steps_taken():
    """Keras's own Nadam is no oracle here: inside a LossScaleOptimizer it does not track its product."""
    optimizer = Nadam(0.05, variant="paper")
    fit(scaled(optimizer))
    assert 0 < optimizer.iterations.numpy() < 8
    assert optimizer.variables[-1].numpy() == pytest.approx(0.9 ** optimizer.iterations.numpy())


@keras.saving.register_keras_serializable("tests")
def rising(t):
    return 0.9 * t / (t + 1)


@pytest.mark.parametrize("schedule", [schedules.sutskever(0.95, 3), rising])
def test_a_saved_model_resumes_exactly(schedule, tmp_path):
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 4, 0.5)
    model = compiled(Nadam(rate, variant="paper", momentum_schedule=schedule))
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded.optimizer), loaded.optimizer.momentum_schedule) == (Nadam, schedule)
    np.testing.assert_array_equal(fit(loaded), fit(model))


def test_resumes_from_the_weights_file_of_the_optimizer_of_keras(tmp_path):
    theirs, ours = compiled(keras.optimizers.Nadam(0.05)), compiled(Nadam())
    fit(theirs)
    fit(ours)
    theirs.save_weights(tmp_path / "model.weights.h5")
    ours.load_weights(tmp_path / "model.weights.h5")
    assert_same_path(fit(ours), fit(theirs), 1e-5)
