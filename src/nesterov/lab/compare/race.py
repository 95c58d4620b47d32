"""Finds the least budget at which a contestant reaches the baseline's result. Every run has a whole schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from nesterov.lab.compare.jobs import TUNING_SEED, Job, Missing
from nesterov.lab.compare.runs import Record, Run, Settings, best_of
from nesterov.lab.compare.tuning import Tuning

# Budgets lie on a ladder. Rung 0 is the baseline's budget, and ten rungs make a factor of two.
_RUNGS_TO_DOUBLE = 10
_LOWEST_RUNG, _TUNING_RUNG, _HIGHEST_RUNG = -60, -10, 10
# A rate counts as tuned for the budgets within this many rungs.
_NEAR = 5
_RATE_FACTORS = (1, 0.5, 2)
# For the estimate of the time left.
USUAL_SCOUTING_RUNS, USUAL_RUNS_A_SEED = 2, 3


@dataclass(frozen=True)
class Race:
    """One contestant against a baseline that has run for `steps`. It is replayed from the stored runs."""

    tuning: Tuning
    record: Record
    baseline: Record
    steps: int

    def result(self) -> Record:
        """The trials, and for each seed the shortest run that arrived or else the longest. Raises `Missing`."""
        label, trials = self.tuning.contestant.label, self.record.short_trials
        if ready := self.tuning.ready(trials):
            steps = self._steps(_TUNING_RUNG)
            raise Missing([Job(label, "short tuning", i, TUNING_SEED, each, steps) for i, each in ready.items()])
        rung, settings = self._scout() if trials else (_TUNING_RUNG, self.tuning.best(trials))
        finals: dict[int, Run] = {}
        for seed, theirs in self.baseline.finals.items():
            # Without a scout, the first seed has further to go.
            stride = 1 if trials or finals else _NEAR
            least = self._least_rung(seed, settings, theirs.score, rung, stride)
            finals[seed] = self._run(least, seed, settings)
            if finals[seed].score <= theirs.score:
                rung = least
        return replace(self.record, trials=trials, finals=finals)

    def _scout(self) -> tuple[int, Settings]:
        """Estimate the budget on the tuning seed, and tune the rate again if that is far from where it was tuned."""
        best = best_of(self.record.short_trials.values())
        theirs = self.baseline.trials.values()
        target = best_of(theirs).score if theirs else self.baseline.finals[TUNING_SEED + 1].score

        scores = {_TUNING_RUNG: best.score}

        def score(rung: int) -> float:
            if rung not in scores:
                scores[rung] = self._run(rung, TUNING_SEED, best.settings).score
            return scores[rung]

        rung = _crossing(score, target, *_bracket(score, target, _TUNING_RUNG, _NEAR))
        if min(scores.values()) > target:  # Where longer runs overfit, the best chance is not at the top.
            rung = min(scores, key=score)
        contestant = self.tuning.contestant
        if abs(rung - _TUNING_RUNG) <= _NEAR or not contestant.searches_rate:
            return rung, best.settings
        low, high = contestant.rates
        rates = [best.lr * factor for factor in _RATE_FACTORS]
        allowed = [lr for lr in rates if contestant.may_widen or low <= lr <= high]
        return rung, best_of([self._run(rung, TUNING_SEED, Settings(lr, best.options)) for lr in allowed]).settings

    def _least_rung(self, seed: int, settings: Settings, target: float, start: int, stride: int) -> int:
        def score(rung: int) -> float:
            return self._run(rung, seed, settings).score

        short, enough = _bracket(score, target, start, stride)
        while enough - short > 1:
            rung = min(_crossing(score, target, short, enough), enough - 1)
            short, enough = (short, rung) if score(rung) <= target else (rung, enough)
        return enough

    def _run(self, rung: int, seed: int, settings: Settings) -> Run:
        steps = self._steps(rung)
        index = f"{steps} steps, seed {seed}, {settings}"
        if index not in self.record.short_runs:
            raise Missing([Job(self.tuning.contestant.label, "short", index, seed, settings, steps)])
        return self.record.short_runs[index]

    def _steps(self, rung: int) -> int:
        return max(1, round(self.steps * math.pow(2, rung / _RUNGS_TO_DOUBLE)))


def _bracket(score: Callable[[int], float], target: float, rung: int, stride: int) -> tuple[int, int]:
    """A rung that falls short and a higher one that is enough, or twice the end of the ladder that was met."""
    arrived = score(rung) <= target
    while True:
        further = max(rung - stride, _LOWEST_RUNG) if arrived else min(rung + stride, _HIGHEST_RUNG)
        if further == rung or (score(further) <= target) != arrived:
            return min(rung, further), max(rung, further)
        rung, stride = further, 2 * stride


def _crossing(score: Callable[[int], float], target: float, short: int, enough: int) -> int:
    """The first rung at which a straight line between the two is at the target."""
    if short == enough:
        return enough
    fall = score(short) - score(enough)
    share = (score(short) - target) / fall if math.isfinite(fall) else 0.5
    return short + max(1, math.ceil(share * (enough - short)))
