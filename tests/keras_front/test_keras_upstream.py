"""A Keras whose private names have changed gives the same steps. Holds on every back end."""

import sys
import warnings

import keras
import numpy as np
import pytest
from keras_front.driver import BACK_END
from numpy_front.problem import GRADIENTS, THETA, assert_same_path

from nesterov import _fallbacks
from nesterov.keras import Nadam, _private

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside Keras

Base = keras.optimizers.Optimizer
SCOPES = sys.modules[keras.StatelessScope.__module__]


@pytest.fixture(autouse=True)
def _nothing_has_failed(monkeypatch):
    monkeypatch.setattr(_fallbacks, "failed", set())
    _private._scope_test.cache_clear()
    yield
    _private._scope_test.cache_clear()


def run(made):
    weights, optimizer = [keras.Variable(THETA, dtype="float32") for _ in range(2)], made(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(weights[:1])
    for gradient in GRADIENTS[:3]:
        optimizer.apply([keras.ops.convert_to_tensor(gradient, "float32")] * 2, weights)
    return np.array([weight.numpy() for weight in weights])


def no_hooks(patch):
    def apply_gradients(self, grads, variables):
        for grad, variable in zip(grads, variables, strict=True):
            variable.assign(variable * (1 - (self.weight_decay or 0) * self.learning_rate))
            self.update_step(grad, variable, self.learning_rate)

    patch.setattr(Base, "_backend_apply_gradients", apply_gradients)


def another_argument(patch):
    def update_step(self, grads, variables, rate, name):
        for grad, variable in zip(grads, variables, strict=True):
            self.update_step(grad, variable, rate)

    patch.setattr(Base, "_backend_update_step", update_step)
    patch.setattr(
        Base, "_backend_apply_gradients", lambda self, *a: self._backend_update_step(*a, self.learning_rate, "")
    )


def no_helpers(patch):
    for name in ("_get_variable_index", "_use_weight_decay"):
        patch.setattr(Base, name, None)


def no_scope_test(patch):
    patch.delattr(SCOPES, "in_stateless_scope")


def blind_scope_test(patch):
    patch.setattr(SCOPES, "in_stateless_scope", lambda: False)


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        (no_hooks, BACK_END != "jax"),
        (another_argument, True),
        (no_helpers, False),
        (no_scope_test, BACK_END == "torch"),
        (blind_scope_test, BACK_END == "torch"),
    ],
)
def test_the_step_is_the_same_with_at_most_one_warning(change, warns, monkeypatch):
    expected = run(keras.optimizers.Nadam)
    change(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_path(run(Nadam), expected, 1e-5)
    assert sum("more slowly" in str(warning.message) for warning in caught) == warns


def test_the_present_keras_needs_no_fallback():
    run(Nadam)
    assert not _fallbacks.failed


def test_update_step_alone_refuses_to_take_a_part_of_the_step():
    weight, optimizer = keras.Variable([1.0]), Nadam()
    optimizer.build([weight])
    with pytest.raises(RuntimeError, match="call apply"):
        optimizer.update_step(keras.ops.ones(1), weight, 0.1)
