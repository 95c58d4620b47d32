import keras
import numpy as np
import pytest
import torch
from keras_front.driver import BACK_END
from lion import lion
from numpy_front.problem import GRADIENTS, THETA, assert_same_path

from nesterov.keras import Nadam, from_rule
from nesterov.kernels.cpu import CpuBatch

pytestmark = [
    pytest.mark.skipif(BACK_END != "torch", reason="Keras has another back end"),
    pytest.mark.filterwarnings("ignore:__array__ implementation"),  # inside Keras
]

GRADS = torch.tensor(GRADIENTS[:4], dtype=torch.float32)


def built(count=1):
    weights, optimizer = [keras.Variable(THETA, dtype="float32") for _ in range(count)], Nadam(0.1, weight_decay=0.1)
    optimizer.build(weights)
    return weights, optimizer


def stepped(grads=GRADS):
    (weight,), optimizer = built()
    for grad in grads:
        optimizer.apply([grad])
    return weight.numpy()


@pytest.mark.parametrize("make", [Nadam, from_rule(lion)])
def test_a_step_is_one_call_of_the_kernel(make, monkeypatch):
    calls, launcher = [], CpuBatch.launcher

    def counting_launcher(batch, last):
        launch = launcher(batch, last)
        return lambda: calls.append(batch) or launch()

    monkeypatch.setattr(CpuBatch, "launcher", counting_launcher)
    weights = [keras.Variable(THETA, dtype="float32") for _ in range(5)]
    optimizer = make(0.1, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(weights[:2])
    for grad in GRADS:
        optimizer.apply([grad] * 5, weights)
    assert calls == [calls[0]] * len(GRADS)


def test_gradients_of_another_layout_or_type():
    assert_same_path(stepped([grad.T.contiguous().T for grad in GRADS]), stepped(), 1e-6)
    assert_same_path(stepped(GRADS.numpy()), stepped(), 0)


def test_variables_of_keras_stay_current_when_torch_converts_a_weight():
    (weight,), optimizer = built()
    _, unconverted = built()
    weight.value.data = weight.value.data.double()
    for grad in GRADS:
        optimizer.apply([grad])
        unconverted.apply([grad])
    for actual, expected in zip(optimizer.variables, unconverted.variables, strict=True):
        assert_same_path(actual.numpy(), expected.numpy(), 1e-6)
    assert_same_path(weight.numpy(), stepped(), 1e-6)


def test_stateless_apply_leaves_the_variables_alone():
    (weight,), optimizer = built()
    values, state = [weight.value], [variable.value for variable in optimizer.variables]
    with torch.no_grad():
        for grad in GRADS:
            values, state = optimizer.stateless_apply(state, [grad], values)
    assert_same_path(values[0], stepped(), 1e-5)
    np.testing.assert_array_equal(weight.numpy(), THETA.astype("float32"))


def test_under_torch_compile():
    (weight,), optimizer = built()
    apply = torch.compile(lambda grad: optimizer.apply([grad]), backend="eager")
    with torch.no_grad():
        for grad in GRADS:
            apply(grad)
    assert_same_path(weight.numpy(), stepped(), 1e-5)
