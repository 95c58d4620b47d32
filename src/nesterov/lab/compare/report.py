"""An experiment's results as a table in the terminal, as CSV files and as one web page."""

import base64
import io
import statistics
from abc import ABC, abstractmethod
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from nesterov.lab.compare import figures
from nesterov.lab.compare.experiment import Experiment
from nesterov.lab.compare.standings import Standing, common_target, rank, verdict
from nesterov.lab.compare.tables import print_table, with_spread, wrapped, write_csv
from nesterov.lab.output import replacing

FILES = ("results.csv", "tuning.csv", "report.html")


class Report(ABC):
    """What every report has. A subclass fills in the table and draws the curves."""

    def __init__(self, experiment: Experiment, standings: list[Standing]) -> None:
        self._experiment, self._standings = experiment, standings
        self._task, self._criterion = experiment.trainer.task, experiment.trainer.criterion

    def publish(self, out: Path) -> None:
        self._write(out)
        print_table(self._headings(), self._rows())
        for line in filter(None, [self._caption(), *self._warnings(), self._verdict(), self._code()]):
            print(line)
        print(f"Results are in {out}; open report.html there.")

    @abstractmethod
    def _ranking(self) -> list[Standing]: ...

    @abstractmethod
    def _headings(self) -> list[str]: ...

    @abstractmethod
    def _figures(self, standing: Standing) -> list[str]:
        """The cells after the label and the rate, for a contestant that did not diverge."""

    @abstractmethod
    def _caption(self) -> str: ...

    @abstractmethod
    def _verdict(self) -> str: ...

    @abstractmethod
    def _curves(self) -> Figure: ...

    def _rows(self) -> list[list[str]]:
        rows = []
        for each in self._ranking():
            failure = ["-", f"{each.divergences} of {len(each.runs)} diverged"]
            cells = failure if each.divergences else self._figures(each)
            row = [wrapped(each.label), wrapped(str(each.runs[0].settings).removeprefix("lr ")), *cells]
            rows.append(row + ["-"] * (len(self._headings()) - len(row)))
        return rows

    def _result_headings(self) -> list[str]:
        return ["Validation loss", *([self._task.metric.name] if self._task.metric else [])]

    def _results(self, standing: Standing) -> list[str]:
        metrics = [metric for run in standing.runs if (metric := run.epochs[-1].metric) is not None]
        return [with_spread(run.loss for run in standing.runs), *([with_spread(metrics)] if metrics else [])]

    def _code(self) -> str | None:
        leader = self._ranking()[0]
        return None if leader.divergences else leader.contestant.code(leader.runs[0].settings, self._task)

    def _write(self, out: Path) -> None:
        results, tuning, page = (out / name for name in FILES)
        by_steps = self._experiment.counts_steps
        write_csv(results, [(each.label, run) for each in self._standings for run in each.runs], by_steps)
        if self._tuned():
            trials = [(each.label, run) for each in self._standings for run in each.record.trials.values()]
            write_csv(tuning, trials, by_steps)
        with replacing(page) as draft:
            draft.write_text(self._page(), encoding="utf-8")

    def _page(self) -> str:
        templates = Environment(
            loader=PackageLoader("nesterov.lab.compare"), autoescape=True, undefined=StrictUndefined
        )
        sensitivity = figures.rate_sensitivity(self._standings, self._criterion) if self._tuned() else None
        return templates.get_template("report.html").render(
            experiment=self._experiment,
            task=self._task,
            criterion=self._criterion.name,
            machines=self._machines(),
            verdict=self._verdict(),
            code=self._code(),
            warnings=self._warnings(),
            headings=self._headings(),
            rows=self._rows(),
            caption=self._caption(),
            curves=_data_url(self._curves()),
            sensitivity=sensitivity and _data_url(sensitivity),
        )

    def _warnings(self) -> list[str]:
        untrained_loss = self._experiment.untrained_loss
        warnings = [warning for each in self._standings if (warning := each.tuning_warning(untrained_loss))]
        if self._tuned() and (fixed := [each.label for each in self._standings if not each.contestant.tuned]):
            warnings.append(f"Run at a fixed rate, while the others were tuned: {', '.join(fixed)}.")
        if len(self._machines()) > 1:
            warnings.append(f"Seconds come from different set-ups: {'; '.join(self._machines())}.")
        return warnings

    def _tuned(self) -> bool:
        return any(standing.contestant.tuned for standing in self._standings)

    def _machines(self) -> list[str]:
        return sorted({run.machine for standing in self._standings for run in standing.runs})


class EqualBudgetReport(Report):
    """`target` is the loss or metric to which steps and seconds are counted; by default, a common one."""

    def __init__(self, experiment: Experiment, standings: list[Standing], target: float | None = None) -> None:
        super().__init__(experiment, standings)
        self._target = common_target(standings) if target is None else self._criterion.signed(target)
        # Part of a schedule says nothing about what a shorter run could do.
        if target is None and self._task.decay:
            self._target = None

    def _ranking(self) -> list[Standing]:
        return rank(self._standings)

    def _headings(self) -> list[str]:
        costs = ["Seconds"] if self._target is None else ["Steps*", "Seconds*"]
        return ["Optimizer", "Rate", "Train loss", *self._result_headings(), *costs]

    def _figures(self, standing: Standing) -> list[str]:
        ends = [run.epochs[-1] for run in standing.runs]
        if self._target is None:
            costs = [f"{statistics.fmean(end.seconds for end in ends):,.2f}"]
        else:
            cost = standing.cost_to_reach(self._target)
            costs = [f"{cost[0]:,.0f}", f"{cost[1]:,.2f}"] if cost else ["-", "-"]
        return [f"{statistics.fmean(end.train_loss for end in ends):#.4g}", *self._results(standing), *costs]

    def _caption(self) -> str:
        caption, seeds = "Results are those at the end of a run", self._experiment.seeds
        caption += f": mean ± standard deviation over {seeds} seeds." if seeds > 1 else "."
        if self._target is not None:
            target = f"{self._criterion.name} {self._criterion.signed(self._target):.4g}"
            return f"{caption} *Counted to {target}; a dash means that a seed never got there."
        return f"{caption} --baseline measures the time to a result."

    def _verdict(self) -> str:
        return verdict(self._standings, self._criterion)

    def _curves(self) -> Figure:
        return figures.loss_curves(self._standings, self._experiment.counts_steps)


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
