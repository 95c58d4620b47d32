"""Any optimizer here as a `method=` of `scipy.optimize.minimize`."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any

import numpy as np

from nesterov._extras import requiring

from ._memory import Array
from ._optimizer import Optimizer
from ._schedule_free import ScheduleFreeOptimizer
from ._sgd import NAG


class Status(IntEnum):
    """The numbers are those of SciPy's BFGS."""

    CONVERGED = 0
    OUT_OF_ITERATIONS = 1
    NOT_FINITE = 3
    STOPPED = 99


_MESSAGES = {
    Status.CONVERGED: "The projected gradient is within tol.",
    Status.OUT_OF_ITERATIONS: "maxiter was reached before the projected gradient was within tol.",
    Status.NOT_FINITE: "The point, the function or its gradient is not finite. Is lr too large?",
    Status.STOPPED: "`callback` raised `StopIteration`.",
}


def scipy_method(optimizer: Callable[..., Optimizer], **settings: Any) -> Callable[..., Any]:
    """A `method=` for `scipy.optimize.minimize` that steps `optimizer(x, **settings)`.

    Each step is projected onto the bounds. The result has `success` only if no component of the projected
    gradient at the returned point exceeds `tol`. Without `jac`, gradients are forward differences.

    Examples:
        >>> from scipy.optimize import minimize
        >>> from nesterov.numpy import SGD
        >>> method = scipy_method(SGD, lr=0.1, momentum=0.5, nesterov=True)
        >>> result = minimize(lambda x: (x - 3) @ (x - 3), [0, 0], method=method, bounds=[(0, 1), (0, None)])
        >>> result.success, result.x.round(3)
        (True, array([1., 3.]))
    """
    with requiring("scipy"):
        import scipy.optimize  # noqa: F401
    trial = optimizer(np.zeros(1), **settings)  # a bad setting is reported here, not inside SciPy
    if trial._maximize or trial._keywords.get("weight_decay"):
        raise ValueError("maximize and weight_decay would change the problem; put the sign or the penalty in fun")
    if isinstance(trial, ScheduleFreeOptimizer):
        raise ValueError("Schedule-Free takes no gradient at the average that it returns, so tol cannot be tested")
    return _Method(optimizer, settings)


@dataclass(frozen=True)
class _Method:
    optimizer: Callable[..., Optimizer]
    settings: dict[str, Any]

    def __call__(
        self,
        fun: Callable[..., Any],
        x0: Array,
        args: tuple[Any, ...] = (),
        *,
        jac: Callable[..., Any] | None = None,
        hess: Any = None,
        hessp: Any = None,
        bounds: Any = None,
        constraints: Any = (),
        callback: Callable[..., Any] | None = None,
        tol: float = 1e-5,
        maxiter: int | None = None,
        disp: bool = False,
        **unknown: Any,
    ) -> Any:
        from scipy.optimize import OptimizeResult, OptimizeWarning

        # SciPy may pass a method new arguments at any time, and itself only warns of options that it does not know.
        if given := [name for name, value in unknown.items() if value is not None]:
            warnings.warn(f"Unknown solver options: {', '.join(given)}", OptimizeWarning, stacklevel=3)
        if constraints:
            raise ValueError("this method handles bounds, but no other constraints")
        if np.iscomplexobj(x0):
            raise TypeError("x0 must be real; pass its real and imaginary parts side by side")
        if hess is not None or hessp is not None:
            warnings.warn("this method does not use Hessian information", RuntimeWarning, stacklevel=3)
        problem = _Problem(fun, jac, args, *_limits(bounds, len(x0)))
        x = problem.project(np.asarray(x0, float))
        optimizer = self.optimizer(x, **self.settings)
        notify = _notifier(callback, problem)

        stopped, maxiter = False, 15_000 if maxiter is None else maxiter
        for steps in count():
            # NAG has a gradient only at the point ahead, so that is the point which is judged and returned.
            point = problem.project(optimizer.point_ahead() if isinstance(optimizer, NAG) and not stopped else x)
            value, gradient = problem.value(point), problem.gradient(point)
            status = Status.STOPPED if stopped else problem.verdict(point, gradient, tol)
            status = status if np.isfinite(value) else Status.NOT_FINITE
            if status != Status.OUT_OF_ITERATIONS or steps >= maxiter:
                break
            Optimizer.step(optimizer, gradient)
            x[...] = problem.project(x)
            try:
                notify(x)
            except StopIteration:
                stopped = True

        if disp:
            print(f"{_MESSAGES[status]}\nValue {value:g} after {steps} steps.")
        return OptimizeResult(
            x=point, fun=value, jac=gradient, nit=steps, nfev=problem.values, njev=problem.gradients,
            success=status == Status.CONVERGED, status=int(status), message=_MESSAGES[status],
        )  # fmt: skip


@dataclass
class _Problem:
    """The user's functions, counted. They see only copies, and only points within the bounds."""

    fun: Callable[..., Any]
    jac: Callable[..., Any] | None
    args: tuple[Any, ...]
    lower: Array
    upper: Array
    values: int = 0
    gradients: int = 0
    _last: tuple[Array, float] | None = None

    def project(self, x: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(x, self.lower), self.upper))

    def value(self, x: Array) -> float:
        """A callback, the loop and the differences each ask at the same point in turn."""
        x = self.project(x)
        if self._last is None or not np.array_equal(x, self._last[0]):
            self.values += 1
            self._last = x, float(np.asarray(self.fun(x.copy(), *self.args)).item())
        return self._last[1]

    def gradient(self, x: Array) -> Array:
        self.gradients += 1
        gradient = np.array(self._differences(x) if self.jac is None else self.jac(x.copy(), *self.args), ndmin=1)
        if gradient.shape != x.shape:
            raise ValueError(f"x has shape {x.shape}, but jac returned {gradient.shape}")
        return gradient

    def _differences(self, x: Array) -> Any:
        from scipy.optimize import approx_fprime

        above, below = self.upper - x, x - self.lower
        size = np.minimum(np.finfo(float).eps ** 0.5 * np.maximum(1, abs(x)), np.maximum(above, below))
        return approx_fprime(x, self.value, np.where(size <= above, size, -size))

    def verdict(self, x: Array, gradient: Array, tol: float) -> Status:
        """How the search ends if it ends here."""
        if not (np.isfinite(x).all() and np.isfinite(gradient).all()):
            return Status.NOT_FINITE
        # The usual x − project(x − gradient) would round to zero wherever x is huge.
        projected = np.minimum(np.maximum(gradient, x - self.upper), x - self.lower)
        return Status.CONVERGED if (abs(projected) <= tol).all() else Status.OUT_OF_ITERATIONS


def _limits(bounds: Any, size: int) -> tuple[Array, Array]:
    from scipy.optimize import Bounds

    if bounds is None:
        bounds = Bounds()
    elif not isinstance(bounds, Bounds):
        bounds = Bounds(
            [-np.inf if low is None else low for low, _ in bounds],
            [np.inf if high is None else high for _, high in bounds],
        )
    if bounds.lb.shape not in ((1,), (size,)):
        raise ValueError(f"x0 has {size} elements, but there are {len(bounds.lb)} bounds")
    if not (bounds.lb <= bounds.ub).all():
        raise ValueError("every lower bound must be at most its upper bound")
    return bounds.lb, bounds.ub


def _notifier(callback: Callable[..., Any] | None, problem: _Problem) -> Callable[[Array], Any]:
    """SciPy tells its two kinds of callback apart by the name of the parameter."""
    from scipy.optimize import OptimizeResult

    if callback is None:
        return lambda x: None
    if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
        return lambda x: callback(intermediate_result=OptimizeResult(x=x.copy(), fun=problem.value(x)))
    return lambda x: callback(x.copy())
