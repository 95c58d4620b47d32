"""Holds on every back end. test_keras_back_ends.py and `make test-tensorflow` run it on the others."""

import inspect

import keras
import numpy as np
import pytest
from keras_front.driver import BACK_END, from_case, run_keras, stepper
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path, portable
from table import CASES, case, over
from transcription import trajectory

import nesterov.keras
from nesterov.keras import SGD, Adam, AdamW, Nadam, RMSprop

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 1.0}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "clipvalue": 0.5}),
    ("Adam", {"epsilon": 1e-2, "clipnorm": 1.0}),
    ("Adam", {"beta_1": 0.8, "beta_2": 0.5, "amsgrad": True, "use_ema": True, "ema_overwrite_frequency": 7}),
    ("AdamW", {"loss_scale_factor": 8.0}),
    ("Nadam", {}),
    ("Nadam", {"weight_decay": 0.1, "global_clipnorm": 1.0, "gradient_accumulation_steps": 3}),
    ("Adamax", {"epsilon": 1e-2}),
    ("RMSprop", {}),
    ("RMSprop", {"rho": 0.8, "momentum": 0.5, "epsilon": 1e-2, "centered": True}),
]


@over(CASES)
def test_follows_the_transcription(case):
    case = portable(case)
    assert_same_path(run_keras(from_case(case)), list(trajectory(case, THETA, GRADIENTS, RATES)), 2e-5)


@pytest.mark.skipif(BACK_END == "jax", reason="JAX has no float64 by default")
@over([case("NAdam", variant="paper"), case("SGD", momentum=0.9), case("RMSprop", centered=True)])
def test_float64_weights_keep_their_precision(case):
    case = portable(case)
    assert_same_path(run_keras(from_case(case), "float64"), list(trajectory(case, THETA, GRADIENTS, RATES)), 1e-12)


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_has_the_path_and_the_variables_of_keras(name, options):
    ours, theirs = (getattr(library, name)(**options) for library in (nesterov.keras, keras.optimizers))
    assert_same_path(run_keras(ours), run_keras(theirs), 1e-5)
    for actual, expected in zip(ours.variables, theirs.variables, strict=True):
        assert_same_path(actual.numpy(), expected.numpy(), 1e-4)


@pytest.mark.parametrize("name", sorted({name for name, _ in SETTINGS}))
def test_takes_the_arguments_of_keras(name):
    ours, theirs = (getattr(library, name) for library in (nesterov.keras, keras.optimizers))
    assert ours(name="x").get_config() == {
        **theirs(name="x").get_config(),
        "variant": "keras",
        "momentum_schedule": None,
    }
    positional = [p.name for p in inspect.signature(ours).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == list(inspect.signature(theirs).parameters)[: len(positional)]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_excluded_constrained_overwritten_and_idle_variables():
    def run(library):
        plain, bias, scale = (keras.Variable(THETA, dtype="float32", name=name) for name in ("plain", "bias", "scale"))
        plain.constraint, scale.overwrite_with_gradient = keras.constraints.NonNeg(), True
        optimizer = library.Nadam(0.1, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        for t, gradient in enumerate(keras.ops.convert_to_tensor(GRADIENTS[:6], "float32")):
            optimizer.apply([gradient, gradient if t % 2 else None, gradient][::-1], [plain, bias, scale][::-1])
        return [variable.numpy() for variable in (plain, bias, scale)]

    assert_same_path(run(nesterov.keras), run(keras.optimizers), 1e-5)


def test_a_setting_changed_between_eager_steps_takes_effect():
    weight, optimizer = keras.Variable([0.0]), SGD(1.0, momentum=0.9)
    optimizer.apply([keras.ops.ones(1)], [weight])
    optimizer.momentum = 0.5
    optimizer.apply([keras.ops.ones(1)], [weight])
    assert weight.numpy() == -2.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_get_float32_moments(dtype):
    weight, optimizer = keras.Variable([1.0, 1.0], dtype=dtype), Nadam(0.25, variant="algoperf")
    stepper(optimizer, [weight])([keras.ops.convert_to_tensor([1e-3, 0.0], dtype)])
    np.testing.assert_allclose(weight.numpy().astype(float), [1 - 0.25 * 1.9, 1], atol=5e-3)
    np.testing.assert_allclose(optimizer.variables[-1].numpy(), [1e-9, 0], rtol=2e-2)


@pytest.mark.parametrize(
    ("optimizer", "options", "cause"),
    [
        (Nadam, {"variant": "flux"}, "unknown variant"),
        (Nadam, {"momentum_schedule": lambda t: 1.5}, "must lie in"),
        (Nadam, {"momentum_schedule": 0.9}, "function of the step"),
        (Nadam, {"amsgrad": True}, "amsgrad"),
        (Adam, {"beta_2": 1.0}, "beta_2"),
        (Adam, {"epsilon": "small"}, "epsilon must be a number"),
        (RMSprop, {"rho": 1.0, "variant": "paper"}, "rho"),
        (AdamW, {"weight_decay": None}, "weight_decay"),
        (SGD, {"momentum": -0.1}, "momentum"),
        (RMSprop, {"variant": "paper", "centered": True}, "not centered"),
    ],
)
def test_bad_settings_are_named(optimizer, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        optimizer(**options)
