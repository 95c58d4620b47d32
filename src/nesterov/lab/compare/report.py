"""An experiment's results as a table in the terminal, as CSV files and as one web page."""

import base64
import csv
import io
import math
import statistics
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table

from nesterov.lab.compare import figures
from nesterov.lab.compare.experiment import Experiment
from nesterov.lab.compare.runs import Run
from nesterov.lab.compare.standings import Standing, common_target, rank, verdict
from nesterov.lab.output import replacing
from nesterov.lab.task import count

FILES = ("results.csv", "tuning.csv", "report.html")
_HEADINGS = ("Optimizer", "Rate", "Train loss", "Validation loss", "Steps*", "Seconds*")


class Report:
    """`target` is the validation loss to which steps and seconds are counted; by default, a common one."""

    def __init__(self, experiment: Experiment, standings: list[Standing], target: float | None = None) -> None:
        self._experiment, self._standings = experiment, standings
        self._target = common_target(standings) if target is None else target
        ranking = rank(standings)
        self._rows = [self._row(standing) for standing in ranking]
        self._code = None if ranking[0].divergences else ranking[0].contestant.code(ranking[0].lr)

    def publish(self, out: Path) -> None:
        self._write(out)
        self._show()
        print(f"Results are in {out}; open report.html there.")

    def _show(self) -> None:
        numbers = (Column(heading, justify="right", no_wrap=True) for heading in _HEADINGS[1:])
        table = Table(Column(_HEADINGS[0], overflow="fold"), *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
        for row in self._rows:
            table.add_row(*row)
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(table)
        for line in filter(None, [self._caption(), *self._warnings(), verdict(self._standings), self._code]):
            console.print(line, soft_wrap=True)

    def _write(self, out: Path) -> None:
        results, tuning, page = (out / name for name in FILES)
        _write_csv(results, ((each.label, run) for each in self._standings for run in each.runs))
        if self._tuned():
            trials = ((each.label, run) for each in self._standings for run in each.record.trials.values())
            _write_csv(tuning, trials)
        with replacing(page) as draft:
            draft.write_text(self._page(), encoding="utf-8")

    def _page(self) -> str:
        templates = Environment(
            loader=PackageLoader("nesterov.lab.compare"), autoescape=True, undefined=StrictUndefined
        )
        task = self._experiment.trainer.task
        return templates.get_template("report.html").render(
            experiment=self._experiment,
            train_size=count(task.train),
            validation_size=count(task.validation),
            machines=self._machines(),
            verdict=verdict(self._standings),
            code=self._code,
            warnings=self._warnings(),
            headings=_HEADINGS,
            rows=self._rows,
            caption=self._caption(),
            curves=_data_url(figures.loss_curves(self._standings)),
            sensitivity=_data_url(figures.rate_sensitivity(self._standings)) if self._tuned() else None,
        )

    def _row(self, standing: Standing) -> list[str]:
        start = [standing.label, f"{standing.lr:g}"]
        if standing.divergences:
            return [*start, "-", f"{standing.divergences} of {len(standing.runs)} diverged", "-", "-"]
        cost = None if self._target is None else standing.cost_to_reach(self._target)
        train_loss = statistics.fmean(run.epochs[-1].train_loss for run in standing.runs)
        spread = f" ± {statistics.stdev(run.loss for run in standing.runs):.2g}" if standing.runs[1:] else ""
        costs = [f"{cost[0]:,.0f}", f"{cost[1]:,.2f}"] if cost else ["-", "-"]
        return [*start, f"{train_loss:#.4g}", f"{standing.loss:#.4g}{spread}", *costs]

    def _caption(self) -> str:
        caption, seeds = "Losses are those of the last epoch", self._experiment.seeds
        caption += f": mean ± standard deviation over {seeds} seeds." if seeds > 1 else "."
        if self._target is not None:
            caption += (
                f" *Counted to a validation loss of {self._target:.4g}; a dash means that a seed never got there."
            )
        return caption

    def _warnings(self) -> list[str]:
        warnings = [warning for each in self._standings if (warning := each.tuning_warning)]
        if self._tuned() and (fixed := [each.label for each in self._standings if not each.contestant.tuned]):
            warnings.append(f"Run at a fixed rate, while the others were tuned: {', '.join(fixed)}.")
        if len(self._machines()) > 1:
            warnings.append(f"Seconds come from different set-ups: {'; '.join(self._machines())}.")
        return warnings

    def _tuned(self) -> bool:
        return any(standing.contestant.tuned for standing in self._standings)

    def _machines(self) -> list[str]:
        return sorted({run.machine for standing in self._standings for run in standing.runs})


def _write_csv(path: Path, runs: Iterable[tuple[str, Run]]) -> None:
    """A label starts with a Python name, so no cell can be taken for a spreadsheet formula."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["optimizer", "seed", "lr", "epoch", "train_loss", "val_loss", "seconds"])
        for label, run in runs:
            rows = [(epoch.train_loss, epoch.val_loss, round(epoch.seconds, 4)) for epoch in run.epochs]
            if run.diverged:
                rows.append((math.nan, math.nan, math.nan))
            writer.writerows([label, run.seed, run.lr, number, *row] for number, row in enumerate(rows, 1))


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
