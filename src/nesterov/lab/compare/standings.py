"""Turns runs into a ranking, a common target and a verdict."""

import math
import statistics
from dataclasses import dataclass

from scipy import stats

from nesterov.lab.compare.contestants import Contestant
from nesterov.lab.compare.runs import Criterion, Record, Run, best_of

CONFIDENCE = 0.95
_RANGE_HINT = "The option lr=(low, high) sets another range."


@dataclass(frozen=True)
class Standing:
    """One contestant's results. Its figures come from the final runs alone."""

    contestant: Contestant
    record: Record

    @property
    def label(self) -> str:
        return self.contestant.label

    @property
    def runs(self) -> list[Run]:
        return list(self.record.finals.values())

    @property
    def divergences(self) -> int:
        return sum(run.diverged for run in self.runs)

    @property
    def score(self) -> float:
        """The mean final score. It is infinite if any seed diverged: survivors would flatter."""
        return statistics.fmean(run.score for run in self.runs)

    def cost_to_reach(self, target: float) -> tuple[float, float] | None:
        """Mean steps and seconds to the first epoch that ends at or below `target`, if every seed has one."""
        firsts = [next((each for each in run.epochs if run.score_at(each) <= target), None) for run in self.runs]
        reached = [epoch for epoch in firsts if epoch]
        if len(reached) < len(firsts):
            return None
        return statistics.fmean(each.steps for each in reached), statistics.fmean(each.seconds for each in reached)

    def tuning_warning(self, untrained_loss: float) -> str | None:
        if not self.record.trials:
            return None
        rates = [run.lr for run in self.record.trials.values()]
        low, high = min(rates), max(rates)
        best = best_of(self.record.trials.values())
        if best.diverged:
            return f"{self.label} diverged at every rate from {low:g} to {high:g}. {_RANGE_HINT}"
        if not best.learned_from(untrained_loss):
            return f"{self.label} learned next to nothing at every rate tried from {low:g} to {high:g}. {_RANGE_HINT}"
        if low < high and best.lr in (low, high):
            return (
                f"The best rate for {self.label}, {best.lr:g}, is at the edge of its range, "
                f"{low:g} to {high:g}, so a better one may lie outside. {_RANGE_HINT}"
            )
        return None


def rank(standings: list[Standing]) -> list[Standing]:
    return sorted(standings, key=lambda standing: (standing.divergences, standing.score))


def common_target(standings: list[Standing]) -> float | None:
    """A score that at least half of the contestants that did not diverge reached on every seed."""
    worst = [max(run.score for run in each.runs) for each in standings if not each.divergences]
    return statistics.median_high(worst) if worst else None


def clearly_beats(first: Standing, second: Standing) -> bool:
    """A paired t-test: on one seed, both start from the same weights and see the same batches."""
    if first.divergences or second.divergences:
        return not first.divergences
    gaps = [theirs.score - ours.score for ours, theirs in zip(first.runs, second.runs, strict=True)]
    if len(gaps) < 2:
        return False
    quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(gaps) - 1))
    return statistics.fmean(gaps) > quantile * statistics.stdev(gaps) / math.sqrt(len(gaps))


def verdict(standings: list[Standing], criterion: Criterion) -> str:
    best, *others = rank(standings)
    if best.divergences:
        return "No winner: every optimizer diverged on at least one seed."
    if not others:
        return f"{best.label} ran alone, so there is nothing to compare."
    if others[0].divergences:
        return f"{best.label} wins: every other optimizer diverged on at least one seed."
    if tied := [other.label for other in others if math.isclose(other.score, best.score, rel_tol=1e-6)]:
        return f"No winner: {_listed([best.label, *tied])} have the same mean {criterion.name}."
    if len(best.runs) == 1:
        return f"{best.label} has the best {criterion.name}, but one seed cannot rule out chance. Try --seeds 3."
    if close := [other.label for other in others if not clearly_beats(best, other)]:
        return (
            f"No clear difference between {_listed([best.label, *close])}. {best.label} has the best "
            f"mean {criterion.name}, but over {len(best.runs)} seeds its lead could be chance."
        )
    return (
        f"{best.label} wins, with {criterion.name} {criterion.signed(best.score):.4g} against "
        f"{criterion.signed(others[0].score):.4g} for "
        f"{others[0].label}. Over {len(best.runs)} seeds it leads every other by more than chance explains."
    )


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"
