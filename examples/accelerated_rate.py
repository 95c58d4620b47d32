"""Nesterov's acceleration: on a convex problem of condition number κ, steps grow as √κ instead of κ.

Run it with: python examples/accelerated_rate.py
"""

import numpy as np
from scipy.optimize import minimize

from nesterov.numpy import NAG, SGD, scipy_method


def steps_needed(kappa: float, size: int = 100) -> tuple[int, int]:
    """Steps of gradient descent and of NAG, to a gradient below 1e-6, on a quadratic with curvatures 1 to κ."""
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))
    hessian = rotation * np.geomspace(1, kappa, size) @ rotation.T

    def steps(method: object) -> int:
        result = minimize(
            lambda x: x @ hessian @ x / 2,
            rotation.sum(axis=1),
            jac=lambda x: hessian @ x,
            method=method,
            tol=1e-6,
            options={"maxiter": 10**6},
        )
        assert result.success, result.message
        return result.nit

    # The textbook settings, which need only the extreme curvatures.
    lr, momentum = 1 / kappa, (kappa**0.5 - 1) / (kappa**0.5 + 1)
    return steps(scipy_method(SGD, lr=lr)), steps(scipy_method(NAG, lr=lr, momentum=momentum))


def main() -> None:
    print(f"{'κ':>7} {'descent':>9} {'÷ κ':>6} {'NAG':>6} {'÷ √κ':>6}")
    for kappa in (10, 100, 1000, 10_000):
        descent, nag = steps_needed(kappa)
        print(f"{kappa:>7} {descent:>9} {descent / kappa:>6.1f} {nag:>6} {nag / kappa**0.5:>6.1f}")


if __name__ == "__main__":
    main()
