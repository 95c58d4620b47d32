"""Chooses a contestant's trials. Nothing is random, so neither an interruption nor more workers change them."""

import math
from dataclasses import dataclass

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.runs import Run, Settings, best_of
from nesterov.lab.compare.search import HIGHEST_RATE, LOWEST_RATE, grid_size, next_rate, rate_off_the_plateau

# Scores this close, at rates this far apart, are one plateau.
_SAME_SCORE, _DISTANT_RATES = 0.002, 10


@dataclass(frozen=True)
class Tuning:
    """A grid of rates, with the other numbers at the middle of their ranges. Then the numbers take turns."""

    contestant: Contestant
    trials: int
    untrained_loss: float

    def ready(self, finished: dict[int, Run]) -> dict[int, Settings]:
        """The trials that are missing and depend on no other missing one, by their number."""
        if not self.contestant.tuned or len(finished) >= self.trials:
            return {}
        indices = range(max(self._grid_size, len(finished) + 1))
        return {index: self._settings(index, list(finished.values())) for index in indices if index not in finished}

    def best(self, finished: dict[int, Run]) -> Settings:
        return best_of(finished.values()).settings if finished else self.contestant.first_settings

    @property
    def _grid_size(self) -> int:
        return grid_size(self.trials) if self.contestant.searches_rate else 1

    @property
    def _limits(self) -> tuple[float, float]:
        return (LOWEST_RATE, HIGHEST_RATE) if self.contestant.may_widen else self.contestant.rates

    def _settings(self, index: int, runs: list[Run]) -> Settings:
        contestant = self.contestant
        if index < self._grid_size:
            lr = next_rate(contestant.rates, self.trials, index, {})
            return Settings(lr, contestant.first_settings.options)
        best = best_of(runs)
        scores = {run.lr: run.score for run in sorted(runs, key=lambda run: -run.score)}
        if contestant.searches_rate and self._is_on_a_plateau(best, runs):
            too_high = min(runs, key=lambda run: run.lr).did_harm(self.untrained_loss)
            return Settings(rate_off_the_plateau(scores, self._limits, too_high), best.options)
        names = ["lr"] * contestant.searches_rate + list(contestant.ranges)
        turn = (index - self._grid_size) % len(names)
        for name in names[turn:] + names[:turn]:
            if name == "lr":
                return Settings(next_rate(contestant.rates, self.trials, index, scores, self._limits), best.options)
            if (value := self._next_value(name, best, runs)) is not None:
                return Settings(best.lr, best.options | {name: value})
        return best.settings

    def _is_on_a_plateau(self, best: Run, runs: list[Run]) -> bool:
        distant = [run for run in runs if max(run.lr / best.lr, best.lr / run.lr) >= _DISTANT_RATES]
        has_twin = any(math.isclose(run.loss, best.loss, rel_tol=_SAME_SCORE) for run in distant)
        return has_twin or not best.learned_from(self.untrained_loss)

    def _next_value(self, name: str, best: Run, runs: list[Run]) -> float | None:
        """The middle of the wider gap beside the best value, unless whole numbers leave none untried."""
        span, tried = self.contestant.ranges[name], {run.options[name] for run in runs}
        here, shares = span.share(best.options[name]), [span.share(value) for value in tried]
        below = max((share for share in shares if share < here), default=0.0)
        above = min((share for share in shares if share > here), default=1.0)
        ends = sorted((below, above), key=lambda end: (-round(abs(end - here), 1), end in shares))
        values = [*(span.at((here + end) / 2) for end in ends), *map(span.at, (*ends, 0, 1))]
        return next((value for value in values if value not in tried), None)
