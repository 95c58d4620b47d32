import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from numpy_front.problem import GRADIENTS, THETA
from table import EACH_CLASS, RISING, over

import nesterov.numpy
from nesterov.numpy import NAdam


def advance(optimizer, gradients):
    for gradient in gradients:
        optimizer.step({"w": gradient, "h": gradient[0]})
    return optimizer


def weights():
    return {"w": np.asfortranarray(THETA), "h": THETA[0].astype("float16")}


@over(EACH_CLASS)
def test_a_resumed_run_equals_an_unbroken_one(case, tmp_path):
    def make(params):
        return getattr(nesterov.numpy, case.name)(params, momentum_schedule=RISING, **case.options)

    first = advance(make(weights()), GRADIENTS[:3])
    first.lr = 0.03
    np.savez(tmp_path / "state.npz", **first.state_dict())
    resumed = make({name: weight.copy(order="C") for name, weight in first.params.items()})
    with np.load(tmp_path / "state.npz") as saved:
        resumed.load_state_dict(saved)
    assert_equal(advance(resumed, GRADIENTS[3:6]).params, advance(first, GRADIENTS[3:6]).params)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_steps_its_own_weights(duplicate):
    original = advance(NAdam(weights(), lr=0.1), GRADIENTS[:3])
    before = copy.deepcopy(original.params)
    twin = advance(duplicate(original), GRADIENTS[3:6])
    assert_equal(original.params, before)
    assert_equal(twin.params, advance(original, GRADIENTS[3:6]).params)


FORMAT_1 = {
    **{"format": 1, "optimizer": "NAdam", "variant": "torch", "lr": 1.0, "0.step": 1.0, "0.mu_product": 0.45007347},
    **{"0.exp_avg": [0.1], "0.exp_avg_sq": [0.001]},
}


def test_reads_format_1():
    weight = np.array([-1.05645])
    optimizer = NAdam(weight)
    optimizer.load_state_dict(FORMAT_1)
    optimizer.step([1.0])
    assert weight.item() == pytest.approx(-1.84014, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "format is 2"),
        ({"optimizer": "Adam"}, "optimizer is 'Adam'"),
        ({"variant": "keras"}, "variant is 'keras'"),
        ({"1.step": 0}, "1.step"),
        ({"0.exp_avg_sq": [0.1, 0.2]}, "0.exp_avg_sq"),
        ({"0.exp_avg_sq": ["x"]}, "0.exp_avg_sq"),
        ({"0.step": -1}, "damaged"),
        ({"lr": np.nan}, "damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, cause):
    optimizer = NAdam(np.zeros(1))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict({**FORMAT_1, **change})
    assert_equal(optimizer.state_dict(), before)


def test_the_count_goes_on_past_float32():
    optimizer = NAdam(np.zeros(1))
    optimizer.load_state_dict({**FORMAT_1, "0.step": 2**24})
    optimizer.step([1.0])
    assert_array_equal(optimizer.state_dict()["0.step"], 2**24 + 1)
