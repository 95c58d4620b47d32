import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy_front.problem import GRADIENTS, RATES, THETA, assert_same_path, maker, run_numpy
from table import CASES, EACH_CLASS, RISING, over
from transcription import trajectory

import nesterov.numpy
import nesterov.torch
from nesterov.numpy import NAG, SGD, Adam, NAdam, RMSprop


@over(CASES)
def test_follows_the_transcription(case):
    assert_same_path(run_numpy(maker(case)), list(trajectory(case, THETA, GRADIENTS, RATES)), 1e-12)


@over(EACH_CLASS)
def test_float32_follows_the_transcription(case):
    assert_same_path(run_numpy(maker(case), "float32"), list(trajectory(case, THETA, GRADIENTS, RATES)), 5e-6)


@over(EACH_CLASS)
def test_has_the_defaults_of_the_torch_class(case):
    ours, theirs = (inspect.signature(getattr(m, case.name)).parameters for m in (nesterov.numpy, nesterov.torch))
    added = {"variant", "momentum_schedule", "cautious_decay", "look_ahead", "look_ahead_decay", "state_dtype"}
    shared = ours.keys() - added
    assert {name: ours[name].default for name in shared} == {name: theirs[name].default for name in shared}


def test_complex_weights_step_as_in_torch():
    gradients = GRADIENTS[:5] + 1j * GRADIENTS[5:10]
    weight = THETA * (1 + 2j)
    param = torch.tensor(weight)
    ours, theirs = Adam(weight, weight_decay=0.1), torch.optim.Adam([param], weight_decay=0.1)
    for gradient in gradients:
        param.grad = torch.tensor(gradient)
        theirs.step()
        ours.step(gradient)
    assert_same_path(weight, param.numpy(), 1e-13)


def test_float16_weights_keep_steps_below_their_spacing():
    weight = np.ones(4000, "float16")
    optimizer = Adam(weight, lr=1e-4)
    for _ in range(500):
        optimizer.step(np.full(4000, 1e-4))  # its square underflows float16
    assert weight.mean(dtype=float) == pytest.approx(0.95, abs=1e-3)


@pytest.mark.parametrize("options", [{"momentum": 0.8}, {"momentum_schedule": RISING}])
def test_nag_takes_its_gradient_ahead(options):
    curvature, weight = np.array([1.0, 5.0]), np.array([1.0, -2.0])
    theta, m = weight.copy(), 0.0
    optimizer = NAG({"x": weight}, lr=0.05, weight_decay=0.1, **options)
    for t in range(1, 30):
        mu = options.get("momentum") or RISING(t)
        m = mu * m + 0.05 * (curvature + 0.1) * (theta - mu * m)
        theta = theta - m
        optimizer.step(lambda point: {"x": curvature * point["x"]})
        assert_same_path(weight, theta, 1e-13)


def test_a_weight_without_a_gradient_waits_with_its_own_count():
    busy, idle, alone = np.ones(3), np.ones(3), np.ones(3)
    both, single = (NAdam(p, weight_decay=0.1, momentum_schedule=RISING) for p in ([busy, idle], alone))
    for t, gradient in enumerate(GRADIENTS[:12, 0, :3]):
        both.step([gradient, None if t % 3 else gradient])
        single.step(None if t % 3 else gradient)
    np.testing.assert_array_equal(idle, alone)
    assert (both.state_dict()["0.step"], both.state_dict()["1.step"]) == (12, 4)


@pytest.mark.parametrize(
    ("optimizer", "options", "cause"),
    [
        (SGD, {"lr": -1}, "lr"),
        (SGD, {"lr": float("nan")}, "lr"),
        (SGD, {"nesterov": True}, "need a momentum"),
        (SGD, {"momentum": 0.9, "dampening": 0.1, "variant": "keras"}, "dampening"),
        (SGD, {"momentum": 1, "variant": "paper"}, "momentum"),
        (SGD, {"momentum_schedule": 0.9}, "function of the step"),
        (NAG, {"variant": "keras"}, "only variant"),
        (Adam, {"betas": (0.9, 1)}, r"betas\[1\]"),
        (Adam, {"variant": "flux"}, "unknown variant"),
        (NAdam, {"variant": "keras", "momentum_decay": 0.1}, "momentum_decay"),
        (RMSprop, {"eps": -1}, "eps"),
    ],
)
def test_bad_settings_are_named(optimizer, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        optimizer(np.ones(2), **options)


def test_a_setting_that_cannot_change_is_not_silently_assigned():
    with pytest.raises(AttributeError, match="momentum"):
        SGD(np.ones(2), momentum=0.9).momentum = 0.5


def test_a_bad_schedule_stops_the_step():
    weight = np.ones(2)
    with pytest.raises(ValueError, match=r"momentum_schedule\(1\)"):
        NAdam(weight, momentum_schedule=lambda t: 1.0).step(weight)
    assert (weight == 1).all()


def test_runs_without_any_framework():
    script = """
import sys
sys.modules.update(torch=None, jax=None, keras=None)
import numpy as np
from nesterov.numpy import NAdam
weight = np.zeros(1)
NAdam(weight, lr=1.0).step(np.ones(1))
print(weight.round(5))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[-1.05645]\n"


def test_the_point_ahead_of_complex_weights_keeps_its_imaginary_part():
    optimizer = nesterov.numpy.NAG(np.zeros(1, np.complex64), lr=1.0, momentum=0.5)
    optimizer.step(lambda _: np.array([1 + 2j]))
    assert optimizer.point_ahead().tolist() == [-1.5 - 3j]
