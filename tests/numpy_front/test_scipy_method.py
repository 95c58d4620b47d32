import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, OptimizeWarning, basinhopping, lsq_linear, minimize, rosen, rosen_der

from nesterov.numpy import NAG, SGD, Adam, AdamW, scipy_method

NESTEROV = scipy_method(SGD, lr=0.05, momentum=0.7, nesterov=True)
METHODS = [NESTEROV, scipy_method(NAG, lr=0.05, momentum=0.7), scipy_method(Adam, lr=0.05, amsgrad=True)]


def bowl(x, centre=3.0):
    return ((x - centre) ** 2).sum()


def slope(x, centre=3.0):
    return 2 * (x - centre)


def test_finds_the_minimum_of_rosenbrock():
    x0 = np.array([-1.2, 1.0])
    result = minimize(rosen, x0, jac=rosen_der, method=scipy_method(NAG, lr=5e-4, momentum=0.97), tol=1e-8)
    assert (result.success, result.status, result.njev, result.nfev) == (True, 0, result.nit + 1, result.nit + 1)
    assert_allclose(result.x, 1, atol=1e-6)
    assert result.fun == rosen(result.x)
    assert_array_equal(result.jac, rosen_der(result.x))
    assert_array_equal(x0, [-1.2, 1.0])


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000), st.sampled_from(METHODS), st.booleans())
def test_bounded_least_squares_agrees_with_scipy_and_stays_inside(seed, method, has_jac):
    random = np.random.default_rng(seed)
    a, b = np.eye(4) + 0.2 * random.normal(size=(4, 4)), random.normal(size=4)
    lower, upper = -random.uniform(size=4), random.uniform(size=4)

    def residual(x):
        assert ((lower <= x) & (x <= upper)).all()
        return a @ x - b

    jac = (lambda x: 2 * a.T @ residual(x)) if has_jac else None
    result = minimize(lambda x: bowl(residual(x), 0), [5] * 4, jac=jac, method=method, bounds=Bounds(lower, upper))
    assert result.success
    assert_allclose(result.x, lsq_linear(a, b, (lower, upper), tol=1e-14).x, atol=1e-3)


def test_args_a_joint_jac_and_bounds_as_pairs():
    bounds = [(None, 1), (None, None), (7, 7)]
    result = minimize(lambda x, c: (bowl(x, c), slope(x, c)), [0, 0, 0], (2.0,), NESTEROV, True, bounds=bounds)
    assert_allclose(result.x, [1, 2, 7], atol=1e-5)
    assert_allclose(minimize(bowl, [0, 0, 0], (2.0,), NESTEROV, bounds=bounds).x, [1, 2, 7], atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_tol_bounds_the_gradient_at_the_result(method):
    loose, tight = (minimize(bowl, [0.0], jac=slope, method=method, tol=tol) for tol in (1e-1, 1e-9))
    assert loose.nit < tight.nit
    assert abs(slope(loose.x)) <= 1e-1
    assert abs(slope(tight.x)) <= 1e-9


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("fun", "jac", "x0", "lr", "status"),
    [
        (bowl, slope, 0.0, 1e-12, 1),  # it barely moves, which is not convergence
        (bowl, slope, 0.0, 1e100, 3),
        (np.sum, np.ones_like, 1e30, 0.1, 1),  # steps round to nothing
        (lambda x: np.nan, np.zeros_like, 0.0, 0.1, 3),
    ],
)
def test_failure_is_reported(fun, jac, x0, lr, status):
    result = minimize(fun, [x0], jac=jac, method=scipy_method(SGD, lr=lr), options={"maxiter": 20})
    assert (result.success, result.status) == (False, status)
    assert result.nit == 20 or status != 1


@pytest.mark.parametrize("method", METHODS)
def test_both_kinds_of_callback_see_every_step_and_can_stop(method):
    points, results = [], []

    def stop_after_three(intermediate_result):
        results.append(intermediate_result)
        if len(results) == 3:
            raise StopIteration

    minimize(bowl, [0.0], jac=slope, method=method, callback=points.append, options={"maxiter": 3})
    result = minimize(bowl, [0.0], jac=slope, method=method, callback=stop_after_three)
    assert (result.success, result.status, result.nit) == (False, 99, 3)
    assert_array_equal([seen.x for seen in results], points)
    assert_array_equal(result.x, points[-1])
    assert [seen.fun for seen in results] == [bowl(x) for x in points]


def test_serves_as_the_local_search_of_basinhopping():
    result = basinhopping(bowl, [0.0], niter=2, minimizer_kwargs={"method": NESTEROV, "jac": slope}, rng=0)
    assert_allclose(result.x, 3, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"constraints": {"type": "eq", "fun": np.sum}}, "constraints"),
        ({"bounds": [(0, 1)] * 3}, "3 bounds"),
        ({"bounds": [(1, 0)] * 2}, "lower bound"),
        ({"jac": lambda x: np.ones(3)}, "jac returned"),
    ],
)
def test_what_it_cannot_honour_is_refused(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        minimize(bowl, [0.0, 0.0], method=NESTEROV, **arguments)


def test_options_of_other_methods_are_treated_as_scipy_treats_them(capsys):
    with pytest.warns(OptimizeWarning, match="maxfev"):
        result = minimize(bowl, [0.0], method=NESTEROV, options={"disp": True, "maxfev": 5})
    assert result.success
    assert result.message in capsys.readouterr().out


def test_a_value_that_is_not_a_number_ends_the_search_there():
    def gap(x):
        return np.nan if 1 < x[0] < 2 else bowl(x)

    result = minimize(gap, [0.0], jac=slope, method=scipy_method(SGD, lr=0.05))
    assert (result.success, result.status, result.nit) == (False, 3, 4)


def test_an_unused_hessian_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="Hessian"):
        minimize(bowl, [0.0], method=NESTEROV, hess=lambda x: 2 * np.eye(1))


def test_settings_that_change_the_problem_are_refused():
    with pytest.raises(ValueError, match="weight_decay"):
        scipy_method(AdamW)


def test_the_example_shows_the_square_root_rate():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "accelerated_rate.py"))
    (descent, nag), (harder_descent, harder_nag) = (example["steps_needed"](kappa) for kappa in (25, 400))
    assert harder_descent / descent == pytest.approx(16, rel=0.25)
    assert harder_nag / nag == pytest.approx(4, rel=0.25)
