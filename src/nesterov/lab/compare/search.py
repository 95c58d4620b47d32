"""The learning-rate search: an even grid, then bisection around the best rate."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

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
    return rate if rate in rates else min(max(float(f"{rate:.2g}"), low), high)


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


class BisectingSampler(BaseSampler):
    """Proposes `next_rate`, for trials that carry their place in the search as the attribute `index`.

    A trial's attribute `grid` is the range to cover first, where that is less than its whole distribution.

    It draws nothing at random, so neither an interruption nor the number of workers changes the rates tried.
    """

    def __init__(self, trials: int) -> None:
        self._trials = trials

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> float:
        assert isinstance(param_distribution, FloatDistribution)
        index = trial.user_attrs["index"]
        losses = {
            earlier.params[param_name]: earlier.values[0]
            for earlier in reversed(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]))
            if earlier.user_attrs["index"] < index
        }
        limits = param_distribution.low, param_distribution.high
        low, high = trial.user_attrs.get("grid", limits)
        return next_rate((low, high), self._trials, index, losses, limits)
