"""A setting that is assigned later takes effect, or is refused. Holds on every back end."""

import keras
import pytest
from keras_front.driver import BACK_END, stepper
from numpy_front.problem import GRADIENTS, THETA, assert_same_path

import nesterov.keras
from nesterov import schedules
from nesterov.keras import SGD, Adam, RMSprop

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras


def gradient(number):
    return [keras.ops.convert_to_tensor(GRADIENTS[number], "float32")]


@pytest.mark.parametrize(
    ("name", "options", "setting", "values"),
    [
        ("SGD", {"momentum": 0.9}, "nesterov", [True, False]),
        ("SGD", {"momentum": 0.9}, "momentum", [0.5, 0.0]),
        ("Adam", {}, "weight_decay", [0.5, None]),
        ("Adam", {"amsgrad": True, "beta_2": 0.5}, "amsgrad", [False, True]),
        ("Nadam", {}, "beta_1", [0.5, 0.8]),
        ("RMSprop", {"centered": True}, "centered", [False, True]),
    ],
)
def test_takes_effect_as_in_keras(name, options, setting, values):
    def run(library):
        weight, optimizer = keras.Variable(THETA, dtype="float32"), getattr(library, name)(0.1, **options)
        optimizer.apply(gradient(0), [weight])
        for number, value in enumerate(values, 1):
            setattr(optimizer, setting, value)
            optimizer.apply(gradient(number), [weight])
            assert optimizer.get_config()[setting] == getattr(optimizer, setting) == value
        return weight.numpy()

    assert_same_path(run(nesterov.keras), run(keras.optimizers), 1e-5)


def test_before_the_build_any_setting_may_change():
    weight, optimizer = keras.Variable([0.0]), SGD(1.0)
    optimizer.momentum, optimizer.nesterov, optimizer.variant = 0.5, True, "torch"
    optimizer.apply([keras.ops.ones(1)], [weight])
    assert (weight.numpy(), optimizer.variables[-1].numpy()) == (-1.5, 1)


@pytest.mark.parametrize(
    ("made", "setting", "value", "cause"),
    [
        (SGD, "momentum", 0.9, "built without"),
        (Adam, "amsgrad", True, "built without"),
        (RMSprop, "centered", True, "built without"),
        (Adam, "momentum_schedule", schedules.warmup(), "built without"),
        (Adam, "use_ema", True, "built without"),
        (Adam, "gradient_accumulation_steps", 2, "cannot change"),
        (Adam, "variant", "torch", "cannot change"),
        (Adam, "beta_2", 1.0, "beta_2 must lie"),
        (Adam, "nesterov", True, "no effect"),
        (Adam, "lr", 0.5, "no effect"),
    ],
)
def test_is_refused_and_changes_nothing(made, setting, value, cause):
    optimizer = made()
    optimizer.build([keras.Variable([0.0])])
    config = optimizer.get_config()
    with pytest.raises((ValueError, AttributeError), match=cause):
        setattr(optimizer, setting, value)
    assert optimizer.get_config() == config


@pytest.mark.parametrize(("setting", "value"), [("nesterov", True), ("clipvalue", 0.01)])
def test_reaches_a_step_that_fit_has_compiled(setting, value):
    def run(library):
        model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(7, kernel_initializer="ones")])
        model.compile(optimizer := library.SGD(0.1, 0.9), "mse")
        model.fit(THETA, THETA, verbose=0)
        if library is nesterov.keras and BACK_END == "tensorflow":
            with pytest.raises(ValueError, match=f"present {setting}.*model.compile"):
                setattr(optimizer, setting, value)
            assert not optimizer.get_config()[setting]
        if library is keras.optimizers or BACK_END == "tensorflow":
            model.compile(optimizer, "mse")
        setattr(optimizer, setting, value)
        model.fit(THETA, THETA, verbose=0)
        return model.get_weights()[0]

    assert_same_path(run(nesterov.keras), run(keras.optimizers), 1e-5)


def test_a_compiled_step_follows_a_setting_that_is_a_variable():
    weight, momentum = keras.Variable([0.0]), keras.Variable(0.9, trainable=False)
    step = stepper(SGD(1.0, momentum), [weight])
    step([keras.ops.ones(1)])
    momentum.assign(0.5)
    step([keras.ops.ones(1)])
    assert weight.numpy() == -2.5
