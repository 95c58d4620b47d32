"""Results as text: labels, tables in the terminal and CSV files."""

import csv
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from nesterov.lab.compare.runs import Run
from nesterov.lab.output import replacing

_LABEL_WIDTH = 24
# rich would cut the cells of a table that is wider than its console.
_ANY_WIDTH = 10_000


def wrapped(label: str) -> str:
    """Lines end only before an option, and so never inside a number."""
    lines = [""]
    for piece in re.split(r"(?<=, )(?=[\w\[\]]+=)|(?<=\w\()", label):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > _LABEL_WIDTH:
            lines.append(" ")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def with_spread(values: Iterable[float], form: str = "#.4g", spread_form: str = ".2g") -> str:
    numbers = list(values)
    spread = f" ± {statistics.stdev(numbers):{spread_form}}" if numbers[1:] else ""
    return f"{statistics.fmean(numbers):{form}}{spread}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    numbers = (Column(heading, justify="right") for heading in headings[1:])
    table = Table(headings[0], *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=_ANY_WIDTH).print(table)


def write_csv(path: Path, runs: list[tuple[str, Run]], by_steps: bool) -> None:
    """A label or an option starts with a Python name, so no cell can be taken for a spreadsheet formula."""
    columns = ["optimizer", "seed", "lr", "steps" if by_steps else "epoch", "train_loss", "val_loss", "seconds"]
    columns += ["metric"] * any(epoch.metric is not None for _, run in runs for epoch in run.epochs)
    columns += ["options"] * any(run.options for _, run in runs)
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, restval=math.nan, extrasaction="ignore")
        writer.writeheader()
        for label, run in runs:
            start = {"optimizer": label, "seed": run.seed, "lr": run.lr, "options": run.settings.searched}
            rows = [vars(epoch) | {"seconds": round(epoch.seconds, 4)} for epoch in run.epochs] + [{}] * run.diverged
            writer.writerows(start | row | {"epoch": number} for number, row in enumerate(rows, 1))
