"""The learning-rate search: an even grid, then bisection around the best rate."""

import math
from itertools import pairwise

import numpy as np

FEWEST_TRIALS = 3
# Beyond these, a rate or its product with a bias correction leaves the range of float32.
LOWEST_RATE, HIGHEST_RATE = 1e-30, 1e30

# Rates closer than this differ by less than seeds do, so the search turns to other gaps.
_FINEST_RATIO = 1.2
_WIDENING = 10


def grid_size(trials: int) -> int:
    """How many trials depend on no other, and so can run at the same time."""
    return max(FEWEST_TRIALS, trials // 2)


def next_rate(
    rates: tuple[float, float],
    trials: int,
    index: int,
    losses: dict[float, float],
    limits: tuple[float, float] | None = None,
) -> float:
    """The rate for trial number `index`, given the loss at each rate tried before it.

    The grid covers `rates`. Later trials may go beyond them as far as `limits`.
    """
    low, high = limits or rates
    if index < grid_size(trials):
        rate = float(np.geomspace(*rates, grid_size(trials))[index])
    elif beyond := _beyond_the_edge(losses, low, high):
        rate = beyond
    else:
        rate = math.sqrt(math.prod(min(pairwise(sorted(losses)), key=lambda gap: _priority(gap, losses))))
    return rate if rate in rates else _rounded(rate, low, high)


def rate_off_the_plateau(losses: dict[float, float], limits: tuple[float, float], lowest_does_harm: bool) -> float:
    """Where to look when the best result is flat: beyond an end that points outward, or else in the widest gap."""
    rates = sorted(losses)
    if lowest_does_harm and rates[0] > limits[0]:
        return _rounded(rates[0] / _WIDENING, *limits)
    if rates[-1] < limits[1] and all(losses[rates[-1]] < losses[rate] for rate in rates[:-1]):
        return _rounded(rates[-1] * _WIDENING, *limits)
    gaps = [gap for gap in pairwise(rates) if math.isfinite(losses[gap[0]])] or list(pairwise(rates))
    widest = max(high / low for low, high in gaps)
    # Of equal gaps the lowest: a rate that is too high also leaves a model flat.
    low, high = next(gap for gap in gaps if gap[1] / gap[0] > widest**0.75)
    return _rounded(math.sqrt(low * high), *limits)


def _rounded(rate: float, low: float, high: float) -> float:
    return min(max(float(f"{rate:.2g}"), low), high)


def _beyond_the_edge(losses: dict[float, float], low: float, high: float) -> float | None:
    """A rate further out, if the outermost one is better than every other or all have diverged."""
    best, second = sorted(losses, key=lambda rate: (losses[rate], rate))[:2]
    if math.isfinite(losses[best]) and losses[best] == losses[second]:
        return None
    if low < best == min(losses):
        return best / _WIDENING
    if high > best == max(losses):
        return best * _WIDENING
    return None


def _priority(gap: tuple[float, float], losses: dict[float, float]) -> tuple[float, ...]:
    """Least for a gap beside the best rate: the wider one, or else the one with the better far end."""
    ratio = gap[1] / gap[0]
    if ratio < _FINEST_RATIO:
        return (1, -ratio)
    near, far = sorted(losses[rate] for rate in gap)
    # Widths come in halvings; the margin keeps the rounding of rates from deciding between equal gaps.
    widest = max(high / low for low, high in pairwise(sorted(losses)) if near in (losses[low], losses[high]))
    return (0, near, ratio < widest**0.75, far)
