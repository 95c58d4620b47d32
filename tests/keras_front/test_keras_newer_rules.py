"""The look-ahead, cautious decay and Schedule-Free's modes. Holds on every back end."""

import keras
import numpy as np
import pytest
from keras_front.driver import BACK_END, run_keras, stepper
from lion import lion
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path
from table import case
from transcription import trajectory

import nesterov.numpy
from nesterov.keras import SGD, AdEMAMix, ScheduleFreeAdamW, ScheduleFreeModes, ScheduleFreeSGD, from_rule
from nesterov.rules import rule

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

ADDED = {"look_ahead": 0.6, "look_ahead_decay": 0.8, "weight_decay": 0.5, "cautious_decay": True}
INPUTS, TARGETS = GRADIENTS[:8, 0].astype("float32"), GRADIENTS[:8, 1, :1].astype("float32")


@rule()
def descent(xp, weight, grad, state, t, *, lr=1e-3):
    return lr * grad


@pytest.mark.parametrize("kind", [SGD, from_rule(descent)])
def test_the_look_ahead_sees_the_cautious_decay_of_keras(kind):
    expected = trajectory(case("SGD", decoupled_weight_decay=True, **ADDED), THETA, GRADIENTS, RATES)
    assert_same_path(run_keras(kind.from_config(kind(**ADDED).get_config())), list(expected), 2e-5)


def test_the_slow_mean_beside_16_bit_weights_is_float32():
    weight, optimizer = keras.Variable([1.0], dtype="bfloat16"), AdEMAMix()
    stepper(optimizer, [weight])([keras.ops.ones(1, "bfloat16")])
    (slow,) = (variable for variable in optimizer.variables if "slow" in variable.name)
    np.testing.assert_allclose(slow.numpy(), 1e-4, rtol=1e-6)


def compiled(optimizer):
    model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(optimizer, "mse")
    return model


def fit(model, *callbacks, **options):
    return model.fit(INPUTS, TARGETS, 4, shuffle=False, verbose=0, callbacks=[*callbacks], **options).history


def average_after(epochs):
    optimizer = nesterov.numpy.ScheduleFreeAdamW(weight := np.ones((7, 1)), lr=0.1)
    optimizer.train()
    for rows in [slice(4), slice(4, 8)] * epochs:
        optimizer.step(INPUTS[rows].T @ (INPUTS[rows] @ weight - TARGETS[rows]) / 2)
    optimizer.eval()
    return weight


def test_validation_checkpoints_and_the_end_of_fit_have_the_average(tmp_path):
    model = compiled(ScheduleFreeAdamW(0.1))
    fit(model, keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"), ScheduleFreeModes())
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_path(loaded.get_weights()[0], average_after(1), 1e-5)
    history = fit(loaded, ScheduleFreeModes(), epochs=2, validation_data=(INPUTS, TARGETS))
    assert_same_path(history["val_loss"], [np.mean((INPUTS @ average_after(n) - TARGETS) ** 2) for n in (2, 3)], 1e-5)
    assert_same_path(loaded.get_weights()[0], average_after(3), 1e-5)


def test_a_model_saved_in_train_mode_loads_in_it(tmp_path):
    model = compiled(keras.optimizers.LossScaleOptimizer(ScheduleFreeAdamW(0.1)))
    fit(model, ScheduleFreeModes())
    model.optimizer.inner_optimizer.train()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert abs(loaded.get_weights()[0] - average_after(1)).max() > 1e-3
    loaded.optimizer.inner_optimizer.eval()
    assert_same_path(loaded.get_weights()[0], average_after(1), 1e-5)


@pytest.mark.filterwarnings("ignore:steps will be skipped")
def test_fit_without_the_callback_is_not_silent_and_loses_nothing():
    model = compiled(ScheduleFreeAdamW(0.1))
    for epochs in range(2):  # the second time, the step has been compiled already
        with pytest.raises(RuntimeError, match=r"not in train mode.*ScheduleFreeModes"):
            fit(model)
        assert_same_path(model.get_weights()[0], average_after(epochs), 1e-5)
        model.optimizer.train()
        with pytest.warns(UserWarning, match="fit ended in train mode"):
            fit(model)
        assert_same_path(model.get_weights()[0], average_after(epochs + 1), 1e-5)


@pytest.mark.skipif(BACK_END == "torch", reason="its steps are not compiled")
def test_compiling_a_step_in_eval_mode_warns():
    with pytest.warns(UserWarning, match="steps will be skipped"):
        stepper(ScheduleFreeSGD(), [keras.Variable([0.0])])([keras.ops.ones(1)])


def test_weights_that_are_set_after_the_build_are_the_start():
    weight, optimizer = keras.Variable([0.0, 0.0]), ScheduleFreeSGD(1.0)
    optimizer.build([weight])
    weight.assign([5.0, -np.inf])
    optimizer.train()
    for _ in range(2):
        optimizer.apply([keras.ops.ones(2)])
    optimizer.eval()
    assert_same_path(weight.numpy(), [3.5, -np.inf], 1e-6)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: SGD(look_ahead_decay=0.9), "no effect without look_ahead"),
        (lambda: SGD(look_ahead=-1), "look_ahead must lie"),
        (lambda: from_rule(lion)(cautious_decay=True), "applies weight_decay itself"),
        (lambda: AdEMAMix(beta_3=1.0), "beta_3"),
        (lambda: ScheduleFreeSGD(use_ema=True), "average already"),
        (lambda: ScheduleFreeSGD().build([keras.Variable([1.0], dtype="bfloat16")]), "bfloat16.*too coarse"),
        (lambda: ScheduleFreeSGD().apply([keras.ops.ones(1)], [keras.Variable([1.0])]), "not in train mode"),
        (lambda: fit(compiled(SGD()), ScheduleFreeModes()), "compiled with a Schedule-Free"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        make()
