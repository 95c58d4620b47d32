"""The searches for settings and for budgets, on made-up losses."""

import math

import pytest

from nesterov.lab.compare.jobs import Missing
from nesterov.lab.compare.lineup import parse_lineup
from nesterov.lab.compare.race import Race
from nesterov.lab.compare.ranges import filled
from nesterov.lab.compare.runs import Epoch, Record, Run
from nesterov.lab.compare.tuning import Tuning


def run(settings, loss, steps=1, seed=0):
    return Run(settings.lr, seed, [Epoch(steps, steps, loss, loss)], loss == math.inf, "", options=settings.options)


def tuning_of(text, trials, untrained_loss=100):
    return Tuning(*parse_lineup(text, {}), trials, untrained_loss)


def tune(text, trials, loss, untrained_loss=100):
    tuning, finished = tuning_of(text, trials, untrained_loss), {}
    while ready := tuning.ready(finished):
        finished |= {index: run(each, loss(each.lr, *each.options.values())) for index, each in ready.items()}
    assert len({str(each.settings) for each in finished.values()}) == trials
    return tuning.best(finished)


@pytest.mark.parametrize(("too_low", "too_high"), [(0.69, 0.693), (0.7, 0.69), (0.6, 0.6001)])
def test_a_plateau_is_left_and_not_refined(too_low, too_high):
    def loss(lr):
        return too_low if lr < 5e-5 else 0.2 if lr < 1e-3 else too_high if lr < 0.5 else math.inf

    assert loss(tune("muon", 5, loss, untrained_loss=0.7).lr) == 0.2


@pytest.mark.parametrize(("best", "flat"), [(1e-7, math.inf), (1e-7, 2.0), (300, None)])
def test_a_range_in_which_nothing_learns_is_widened_the_right_way(best, flat):
    def loss(lr):
        return 0.1 if best / 5 < lr < best * 5 else flat if flat and lr > best else 1 - min(lr / best, 0.01)

    assert loss(tune("adam", 8, loss, untrained_loss=1).lr) == 0.1


def test_the_rate_and_another_number_are_found_together():
    best = tune("adamw(weight_decay=(0.001, 0.1))", 16, lambda *at: 1 + math.dist(map(math.log10, at), (-2.5, -1.3)))
    assert (best.lr, best.options["weight_decay"]) == pytest.approx((0.0032, 0.05), rel=0.35)


def test_whole_numbers_are_searched_at_a_fixed_rate():
    assert tune("muon(lr=0.01, ns_steps=(3, 6))", 4, lambda lr, steps: steps).options == {"ns_steps": 3}


def test_a_pair_is_a_range_unless_the_option_takes_one():
    adam, adafactor = parse_lineup("adam(betas=(0.9, (0.9, 0.999)), ema_decay=(0, 0.5)),adafactor(eps=(1e-9, 1))", {})
    assert filled(adam.options, adam.first_settings.options) == {"betas": (0.9, 0.99), "ema_decay": 0.25}
    assert not adafactor.ranges


def race(speed):
    """The contestant needs 1/speed of the baseline's steps at its best rate, which is higher in short runs."""
    tuning, record = tuning_of("adam(lr=(1e-3, 1e-1))", 6), Record({}, {})
    theirs = {seed: run(tuning.best({}), 1 + seed / 100, 1000, seed) for seed in range(4)}
    baseline = Record({0: theirs.pop(0)}, theirs)
    while True:
        try:
            return Race(tuning, record, baseline, 1000).result()
        except Missing as missing:
            for job in missing.jobs:
                mistuning = 1 + 0.01 * math.log(job.settings.lr * job.steps / 5) ** 2
                loss = mistuning * (1000 / speed / job.steps) ** 0.3 + job.seed / 100
                runs = record.short_runs if job.stage == "short" else record.short_trials
                runs[job.index] = run(job.settings, loss, job.steps, job.seed)


@pytest.mark.parametrize(("speed", "most_runs"), [(0.8, 13), (1.7, 8), (2.5, 8), (6, 13)])
def test_the_least_budget_is_found_in_few_runs(speed, most_runs):
    result = race(speed)
    assert list(result.finals) == [1, 2, 3]
    assert all(1000 / speed <= each.epochs[-1].steps < 1090 / speed for each in result.finals.values())
    assert len(result.short_runs) <= most_runs


def test_the_rate_is_tuned_again_far_from_half_of_the_budget():
    assert (race(2).finals[1].lr, race(6).finals[1].lr) == (0.01, 0.02)


def test_the_search_gives_up_at_twice_the_baselines_budget():
    assert [each.epochs[-1].steps for each in race(0.1).finals.values()] == [2000] * 3
