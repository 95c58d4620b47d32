"""The rule language through the NumPy front end, against the rule's own function called with NumPy as `xp`."""

from types import SimpleNamespace

import numpy as np
import pytest
from adagrad import adagrad
from lamb import lamb
from lion import lion
from platforms.formats import LENGTHS

from nesterov.numpy import _calls, from_rule
from nesterov.rules import Moment, Scalar, rule

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
TOLERANCES = {"float32": 1e-5, "float64": 1e-13}
SPECIAL = [0.0, -0.0, 1.0, -1.0, -2.5, 1e-20, 50.0, -50.0, 1e4, -1e4, np.inf, -np.inf, np.nan]

FUNCTIONS = {
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "tanh": lambda xp, x: xp.tanh(x),
    "power": lambda xp, x: x**1.7,
    "power_of_three": lambda xp, x: 3.0**x,
    # LLVM turns these two into calls of exp2, exp10 or ldexp.
    "power_of_two": lambda xp, x: 2.0**x,
    "power_of_ten": lambda xp, x: 10.0 ** xp.minimum(x, 9),
    "floor": lambda xp, x: xp.floor(x),
    "sqrt": lambda xp, x: xp.sqrt(x),
    "choice": lambda xp, x: xp.where(xp.isfinite(x), xp.clip(x, -1, 2) * xp.sign(x), xp.abs(x)),
}
REDUCTIONS = ("sum", "max", "min", "mean")


@rule(**dict.fromkeys(FUNCTIONS, Moment()))
def of_each_element(xp, weight, grad, state, t):
    for name, function in FUNCTIONS.items():
        setattr(state, name, function(xp, grad))
    return 0.0


@rule(**dict.fromkeys([*FUNCTIONS, *REDUCTIONS], Scalar()))
def of_each_tensor(xp, weight, grad, state, t):
    for name in REDUCTIONS:
        setattr(state, name, getattr(xp, name)(grad))
    for name, function in FUNCTIONS.items():
        setattr(state, name, function(xp, t + 0.25))
    return 0.0


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(_calls, "_BYTES_PER_THREAD", 1)


def normal(dtype, seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=length).astype(dtype) for length in LENGTHS]


def assert_follows_its_function(tested, dtype, gradients, atol=0.0):
    weights, expected = normal(dtype, 0), [weight.astype(np.float64) for weight in normal(dtype, 0)]
    optimizer = from_rule(tested)(weights)
    assert [type(call) for call in optimizer._calls] == [_calls._KernelCall]
    states = [SimpleNamespace(**dict.fromkeys(tested.state, 0.0)) for _ in weights]
    for t, grads in enumerate(gradients, 1):
        optimizer.step(grads)
        for weight, grad, state, slot in zip(expected, grads, states, optimizer._slots, strict=True):
            with np.errstate(all="ignore"):
                weight -= tested.function(np, weight, grad.astype(np.float64), state, np.float64(t))
                wanted = {name: np.asarray(x, dtype if np.ndim(x) else None) for name, x in vars(state).items()}
            actual = {"weight": slot.weight, **slot.state}
            for name, value in {"weight": weight, **wanted}.items():
                np.testing.assert_allclose(actual[name], value, rtol=TOLERANCES[dtype], atol=atol, err_msg=name)


@each_dtype
def test_functions_of_each_element(dtype):
    grads = [3 * grad for grad in normal(dtype, 1)]
    for grad in grads[1:]:
        grad[: len(SPECIAL)] = grad[-len(SPECIAL) :] = SPECIAL
    assert_follows_its_function(of_each_element, dtype, [grads])


@each_dtype
def test_reductions_and_functions_of_each_tensor(dtype):
    positive = [grad + 5 for grad in normal(dtype, 1)]
    with_nan = [np.append(grad[1:], np.nan).astype(dtype) for grad in positive]
    assert_follows_its_function(of_each_tensor, dtype, [positive, [-grad for grad in positive], with_nan])


@each_dtype
@pytest.mark.parametrize("example", [lion, lamb, adagrad], ids=lambda example: example.__name__)
def test_the_examples(example, dtype):
    gradients = [normal(dtype, seed) for seed in (1, 2, 3)]
    assert_follows_its_function(example, dtype, gradients, atol=TOLERANCES[dtype] / 20)
