"""Values at the ends of the range, refused steps, and files of an earlier release. Holds on every back end."""

import gzip
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from keras_front.driver import BACK_END, stepper
from numpy_front.problem import assert_same_path
from optax_front.sample_rules import anchored, flat, lamb
from stored.runs_to_store import AFTER, KERAS, keras_steps

import nesterov.keras
from nesterov.keras import SGD, AdamW, Nadam, from_rule

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

STORED = Path(__file__).parents[1] / "stored" / "format_1" / "keras.pickle.gz"


@pytest.mark.parametrize("label", KERAS)
def test_format_1_continues(label, tmp_path):
    run = pickle.loads(gzip.decompress(STORED.read_bytes()))[label]
    (tmp_path / "model.keras").write_bytes(run["file"])
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.jit_compile = BACK_END == "jax"  # the files ask for it, and torch.compile would take minutes
    assert type(model.optimizer) is getattr(nesterov.keras, KERAS[label][0])
    assert_same_path(flat(keras_steps(model, AFTER)), flat(run["later"]), 3e-6)


def stepped(optimizer, weight, grad, steps=1):
    variable = keras.Variable(np.float32(weight))
    step = stepper(optimizer, [variable])
    for _ in range(steps):
        step([keras.ops.convert_to_tensor(np.float32(grad))])
    return variable.numpy()


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("made", [SGD, AdamW, from_rule(lamb), from_rule(anchored)])
def test_an_infinite_weight_stays(made, decay):
    masked, zero = (stepped(made(0.1, weight_decay=decay), [0, 1, last], [1, 1, 0], 2) for last in (-np.inf, 0))
    np.testing.assert_array_equal(masked, [*zero[:2], -np.inf])


@pytest.mark.parametrize("name", ["Adam", "Nadam", "Adamax"])
def test_tiny_gradients_step_no_further_than_in_keras(name):
    ours, theirs = (
        stepped(getattr(library, name)(0.1, epsilon=1e-30), [0, 0], [1e-17, 1e-18])
        for library in (nesterov.keras, keras.optimizers)
    )
    assert -0.2 < ours[0] < -0.09
    assert (abs(ours) <= 1.001 * abs(theirs)).all()


@pytest.mark.parametrize(
    ("options", "shapes", "cause"),
    [
        ({}, [2, 2, 1], "gradient"),
        ({"gradient_accumulation_steps": 2}, [2, 2, 3], "gradient"),
        ({}, [2, 2], "3 variables"),
        ({"momentum_schedule": lambda t: 0.4 * t}, [2, 2, 2], r"momentum_schedule\(3\)"),
    ],
)
def test_a_refused_step_changes_nothing(options, shapes, cause):
    weights, optimizer = [keras.Variable([1.0, 2.0]) for _ in range(3)], Nadam(0.1, weight_decay=0.1, **options)
    weights[0].overwrite_with_gradient = True
    optimizer.apply([2 * keras.ops.ones(2)] * 3, weights)
    before = flat([variable.numpy() for variable in weights + optimizer.variables])
    with pytest.raises(ValueError, match=cause):
        optimizer.apply([*map(keras.ops.ones, shapes)], weights)
    np.testing.assert_array_equal(flat([variable.numpy() for variable in weights + optimizer.variables]), before)


def test_a_variable_that_is_listed_twice_steps_twice():
    weight, optimizer = keras.Variable([0.0]), SGD(1.0, momentum=0.5)
    optimizer.build([weight])
    optimizer.apply([keras.ops.ones(1)] * 2, [weight] * 2)
    assert weight.numpy() == -2.5


def test_a_subclass_may_give_each_variable_its_rate():
    class Layerwise(SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate * variable.shape[0])

    weights = [keras.Variable([0.0]), keras.Variable([0.0, 0.0])]
    stepper(Layerwise(1.0), weights)([keras.ops.ones(1), keras.ops.ones(2)])
    assert [*flat([weight.numpy() for weight in weights])] == [-1, -2, -2]
