import math

import pytest

from nesterov.lab.compare.search import next_rate


def search(loss, trials=12, rates=(1e-5, 1.0), limits=None):
    losses = {}
    for index in range(trials):
        rate = next_rate(rates, trials, index, losses, limits)
        losses[rate] = loss(rate)
    return losses


def test_half_of_the_budget_covers_the_range_evenly():
    assert list(search(math.log))[:6] == [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0]


@pytest.mark.parametrize("best", [2e-5, 4e-4, 1e-3, 7e-3, 0.05, 0.6])
def test_the_rest_closes_in_on_the_best_rate_even_beside_divergence(best):
    losses = search(lambda rate: math.inf if rate > 2 * best else abs(math.log(rate / best)))
    assert min(losses, key=losses.get) == pytest.approx(best, rel=0.2)


@pytest.mark.parametrize("loss", [math.log, lambda rate: -rate, lambda rate: 1.0, lambda rate: math.inf])
def test_no_trial_repeats_a_rate_or_leaves_the_range(loss):
    rates = search(loss, trials=50, rates=(1.234e-4, 0.987))
    assert (len(rates), min(rates), max(rates)) == (50, 1.234e-4, 0.987)


@pytest.mark.parametrize("best", [3e-8, 2e-6, 5.0, 300.0])
def test_a_range_that_may_widen_reaches_a_best_rate_outside_it(best):
    losses = search(lambda rate: math.inf if rate > 4 * best else abs(math.log(rate / best)), limits=(1e-30, 1e30))
    assert best / 2 < min(losses, key=losses.get) < best * 2
