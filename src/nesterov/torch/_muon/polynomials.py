"""The coefficients (a, b, c) of the steps σ ← a·σ + b·σ³ + c·σ⁵ that drive singular values towards 1."""

from typing import TypeAlias

Polynomial: TypeAlias = tuple[float, ...]

CLASSIC = (3.4445, -4.775, 2.0315)
"""Those of Jordan et al. (2024). Five steps take every σ above 0.0015 of the Frobenius norm into [0.68, 1.21]."""

QUICK: tuple[Polynomial, ...] = (
    (4.0969, -11.3007, 7.9828),
    (4.0969, -11.3007, 7.9828),
    (4.0119, -10.6496, 7.4354),
    (4.1557, -8.7684, 5.6533),
)
"""These four take every σ above 0.0025 of (Σσ⁴)^¼ into [0.65, 1.18]. That norm comes free with the first XXᵀ.

As in Amsel et al. (2025), each is the quintic that strays least from a constant over the range that the one before
leaves. For the sake of rounding, that range is widened by 2% at the top, and cut at 2% of the top below. The last is
scaled to the root mean square of the classic result, so a learning rate means the same.
"""
