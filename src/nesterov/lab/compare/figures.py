"""Pictures of an experiment."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from nesterov.lab.compare.runs import Criterion, best_of
from nesterov.lab.compare.standings import Standing
from nesterov.lab.compare.tables import wrapped

# A loss this many times the median one has blown up, and would flatten every other curve.
_OFF_THE_SCALE = 30


def loss_curves(standings: list[Standing], by_steps: bool = False) -> Figure:
    """Training and validation loss: a line for the mean over seeds and a band for their range."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    drawn: list[float] = []
    for axes, title, field in zip(panels, ("Training", "Validation"), ("train_loss", "val_loss"), strict=True):
        for standing, label, colour in styled(standings):
            # A curve ends where its first seed diverged.
            length = min(len(run.epochs) for run in standing.runs)
            losses = np.array([[getattr(each, field) for each in run.epochs[:length]] for run in standing.runs])
            epochs = [each.steps for each in standing.runs[0].epochs[:length]] if by_steps else range(1, length + 1)
            name = f"{label} (diverged)" if standing.divergences else label
            axes.plot(epochs, losses.mean(0), ".-", color=colour, label=name)
            axes.fill_between(epochs, losses.min(0), losses.max(0), color=colour, alpha=0.18, linewidth=0)
            drawn.extend(losses.flat)
        axes.set(title=title, xlabel="Step" if by_steps else "Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
    _fit_losses(panels[0], drawn, "Loss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def loss_against_time(standings: list[Standing], baseline: Standing, criterion: Criterion) -> Figure:
    """A line for each seed's run, which ends in a dot, and a dashed one at the baseline's mean result."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    drawn: list[float] = []
    for standing, label, colour in styled(standings):
        for place, run in enumerate(standing.runs):
            values = [criterion.signed(run.score_at(each)) for each in run.epochs]
            seconds = [each.seconds for each in run.epochs]
            axes.plot(seconds, values, color=colour, alpha=0.7, label=None if place else label)
            axes.plot(seconds[-1:], values[-1:], "x" if run.diverged else "o", color=colour)
            drawn += values
    axes.axhline(criterion.signed(baseline.score), color="grey", linestyle="--", linewidth=1)
    axes.set(xlabel="Seconds of training", xlim=(0, None))
    axes.grid(alpha=0.25)
    _fit_results(axes, drawn, criterion)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def rate_sensitivity(standings: list[Standing], criterion: Criterion) -> Figure:
    """Each tuning trial's result against its rate, with a ring on the best and a cross if off the scale."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", xlabel="Learning rate")
    axes.grid(alpha=0.25)
    results = [criterion.signed(run.score) for each in standings for run in each.record.trials.values()]
    ceiling = _fit_results(axes, results, criterion)
    for standing, label, colour in styled(standings):
        if not standing.record.trials:
            continue
        trials = standing.record.trials.values()
        rates, values = np.array(sorted((run.lr, criterion.signed(run.score)) for run in trials)).T
        shown, best = np.isfinite(values) & (values <= ceiling), best_of(trials)
        style = "." if standing.contestant.ranges else ".-"
        axes.plot(rates, np.where(shown, values, np.nan), style, color=colour, label=label)
        axes.plot(best.lr, criterion.signed(best.score), "o", color=colour, markersize=11, fillstyle="none")
        for rate in rates[~shown]:
            axes.plot(rate, 1, "x", color=colour, transform=axes.get_xaxis_transform(), clip_on=False)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def styled(standings: list[Standing]) -> Iterator[tuple[Standing, str, tuple[float, ...]]]:
    """Each standing with a label that Matplotlib will not read as mathematics, and its colour."""
    for place, standing in enumerate(standings):
        # tab20 alternates strong and pale shades; the strong ones go first.
        colour = colormaps["tab20"]((2 * place + place // 10) % 20)
        yield standing, _as_text(wrapped(standing.label)), colour


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")


def _fit_results(axes: Axes, values: list[float], criterion: Criterion) -> float:
    label = _as_text(criterion.name[:1].upper() + criterion.name[1:])
    if criterion.metric_sign >= 0:
        return _fit_losses(axes, values, label)
    axes.set_ylabel(label)
    return math.inf


def _fit_losses(axes: Axes, losses: list[float], label: str) -> float:
    """Scale the vertical axis to the losses that have not blown up, and return the highest of them."""
    axes.set_ylabel(label)
    finite = np.array([loss for loss in losses if math.isfinite(loss)])
    if not finite.size:
        return -math.inf
    if finite.min() <= 0:
        return float(finite.max())
    low, high = finite.min(), finite[finite <= _OFF_THE_SCALE * np.median(finite)].max()
    axes.set(yscale="log", ylim=(low / 1.1, high * 1.1))
    if high / low < 3:
        axes.yaxis.set_major_locator(MaxNLocator(7))
    elif high / low < 1000:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high / low < 30 else (1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    return float(high)
