"""`state_dtype="bfloat16"`."""

import keras
import numpy as np
import pytest
from keras_front.driver import stepper

from nesterov.keras import SGD, Adam, Nadam


class OneByOne(Adam):
    def update_step(self, *args):
        super().update_step(*args)


@pytest.mark.parametrize("kind", [Adam, OneByOne])
def test_a_second_moment_decays_without_bias(kind):
    optimizer, weight = kind(state_dtype="bfloat16"), keras.Variable(np.zeros((64, 64), "float32"))
    step = stepper(optimizer, [weight])
    for gradient in [1] + [0] * 100:
        step([keras.ops.full((64, 64), gradient, "float32")])
    first, second = optimizer.variables[-2:]
    assert first.dtype == second.dtype == "bfloat16"
    mean = keras.ops.convert_to_numpy(keras.ops.cast(second, "float32")).mean()
    assert mean == pytest.approx(1e-3 * 0.999**100, rel=3e-3)


def test_a_saved_model_resumes_exactly(tmp_path):
    model, data = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]), (np.eye(4), np.ones((4, 3)))
    model.compile(Nadam(0.1, state_dtype="bfloat16"), "mse")
    model.train_on_batch(*data)
    model.save(tmp_path / "model.keras")
    twin = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, twin, model, twin):
        each.train_on_batch(*data)
    np.testing.assert_array_equal(twin.get_weights()[0], model.get_weights()[0])
    with pytest.raises(ValueError, match="cannot change"):
        twin.optimizer.state_dtype = None


def test_other_formats_are_refused():
    with pytest.raises(ValueError, match="bfloat16"):
        Adam(state_dtype="int8")
    with pytest.raises(ValueError, match="no state"):
        SGD(state_dtype="bfloat16")
