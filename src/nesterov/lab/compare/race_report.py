"""The report on the time that each contestant needs to reach the baseline's result."""

import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from nesterov.lab.compare import figures
from nesterov.lab.compare.experiment import Experiment
from nesterov.lab.compare.report import Report
from nesterov.lab.compare.runs import Run
from nesterov.lab.compare.standings import Standing
from nesterov.lab.compare.tables import with_spread, write_csv
from nesterov.lab.output import replacing

FILES = ("budgets.csv", "loss_against_time.png")


class RaceReport(Report):
    def __init__(self, experiment: Experiment, standings: list[Standing]) -> None:
        super().__init__(experiment, standings)
        self._baseline = next(each for each in standings if each.label == experiment.baseline)

    def _ranking(self) -> list[Standing]:
        return sorted(self._standings, key=self._time_ratio)

    def _headings(self) -> list[str]:
        return ["Optimizer", "Rate", "Steps", "Seconds", "Step ratio", "Time ratio", *self._result_headings()]

    def _figures(self, standing: Standing) -> list[str]:
        if misses := self._misses(standing):
            longest = max(run.epochs[-1].steps for run in standing.runs)
            return [f"> {longest:,}", f"{misses} of {len(standing.runs)} missed", "-", "-", *self._results(standing)]
        return [
            with_spread((run.epochs[-1].steps for run in standing.runs), ",.0f", ",.0f"),
            with_spread((run.epochs[-1].seconds for run in standing.runs), ",.2f", ",.2f"),
            *(with_spread(self._ratios(standing, cost), ".2f", ".2f") for cost in ("steps", "seconds")),
            *self._results(standing),
        ]

    def _caption(self) -> str:
        return (
            f"On each seed, the shortest run found that ends with the baseline's final {self._criterion.name} or "
            f"better, in budgets 7% apart: mean ± standard deviation. Seeds: {self._experiment.seeds}."
        )

    def _verdict(self) -> str:
        leader, baseline = self._ranking()[0], self._baseline
        result = f"the final {self._criterion.name} of {baseline.label}"
        if leader is baseline:
            return f"No optimizer reached {result} on every seed and in less time."
        ratios = self._ratios(leader, "seconds")
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} by seed" if ratios[1:] else "on one seed, which may be chance"
        return f"{leader.label} reached {result} in {self._time_ratio(leader):.2f} of the time ({spread})."

    def _curves(self) -> Figure:
        return figures.loss_against_time(self._standings, self._baseline, self._criterion)

    def _write(self, out: Path) -> None:
        super()._write(out)
        budgets, picture = (out / name for name in FILES)
        runs = [(each.label, run.ending) for each in self._standings for run in each.record.short_runs.values()]
        write_csv(budgets, runs, by_steps=True)
        with replacing(picture) as draft:
            self._curves().savefig(draft, dpi=140)

    def _pairs(self, standing: Standing) -> list[tuple[Run, Run]]:
        return list(zip(standing.runs, self._baseline.runs, strict=True))

    def _misses(self, standing: Standing) -> int:
        return sum(ours.score > theirs.score for ours, theirs in self._pairs(standing))

    def _ratios(self, standing: Standing, cost: str) -> list[float]:
        ends = [(ours.epochs[-1], theirs.epochs[-1]) for ours, theirs in self._pairs(standing)]
        return [getattr(ours, cost) / getattr(theirs, cost) for ours, theirs in ends]

    def _time_ratio(self, standing: Standing) -> float:
        return math.inf if self._misses(standing) else statistics.fmean(self._ratios(standing, "seconds"))
