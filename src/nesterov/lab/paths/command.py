"""`nesterov paths`: pictures of how optimizers move."""

import argparse

import torch
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nesterov.lab.output import replacing
from nesterov.lab.paths.surfaces import BOWL, MOMENTUM, SURFACES, Points, Surface

_FRAMES = 50
_FRAMES_PER_SECOND = 10


def run(arguments: argparse.Namespace) -> None:
    still, moving, diagram = (arguments.out / name for name in ("paths.png", "paths.gif", "look_ahead.png"))
    arguments.out.mkdir(parents=True, exist_ok=True)
    figure, paths = _paths_figure()
    with replacing(still) as draft:
        figure.savefig(draft, dpi=120)
    with replacing(moving) as draft:
        _animate(figure, paths).save(draft, PillowWriter(_FRAMES_PER_SECOND), dpi=72)
    with replacing(diagram) as draft:
        _look_ahead_figure().savefig(draft, dpi=120)
    print(f"Wrote {still}, {moving} and {diagram}.")


def _paths_figure() -> tuple[Figure, dict[Line2D, Points]]:
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    paths = {}
    for axes, surface in zip(figure.subplots(1, len(SURFACES)), SURFACES, strict=True):
        _draw_surface(axes, surface, f"{surface.name}, {surface.steps:,} steps")
        for label, build in surface.optimizers().items():
            path = surface.trace(build)
            (line,) = axes.plot(*path.T, "o-", label=label, linewidth=1.3, markevery=[-1], alpha=0.9)
            paths[line] = path
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure, paths


def _animate(figure: Figure, paths: dict[Line2D, Points]) -> FuncAnimation:
    # The layout is settled, and solving it again for each frame would double the time.
    figure.set_layout_engine("none")

    def show(frame: int) -> list[Line2D]:
        # Time starts slowly, because the first steps are the longest.
        elapsed = (frame / (_FRAMES - 1)) ** 2
        for line, path in paths.items():
            line.set_data(*path[: 1 + round(elapsed * (len(path) - 1))].T)
        return list(paths)

    return FuncAnimation(figure, show, _FRAMES)


def _look_ahead_figure() -> Figure:
    """The second step of each optimizer. Their first steps are equal, so both have the same momentum."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    titles = {"Momentum": "Momentum: the gradient here", "NAG": "NAG: the gradient at the point ahead"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        _draw_surface(axes, BOWL, title)
        axes.set_aspect("equal")
        before, here, after = BOWL.trace(BOWL.optimizers()[name])
        ahead = here + MOMENTUM * (here - before)
        probe = ahead if name == "NAG" else here
        _arrow(axes, before, here, "previous step", "0.55")
        _arrow(axes, here, ahead, "momentum step", "C2")
        _arrow(axes, probe, probe + after - ahead, "gradient step", "C3")
        _arrow(axes, here, after, "step taken", "C0")
        axes.plot(*probe, "o", color="C3", label="where the gradient is taken")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_surface(axes: Axes, surface: Surface, title: str) -> None:
    x, y = torch.meshgrid(*(torch.linspace(*span, 200) for span in (surface.x_range, surface.y_range)), indexing="xy")
    # The logarithm spaces the contours so that both the walls and the floor of a valley show.
    axes.contour(x, y, (surface.loss(x, y) + 0.05).log(), levels=14, colors="0.82", linewidths=0.7, linestyles="-")
    axes.plot(*zip(*surface.minima, strict=True), "k*", markersize=12)
    axes.set(title=title, xlim=surface.x_range, ylim=surface.y_range)


def _arrow(axes: Axes, tail: Points, head: Points, label: str, colour: str) -> None:
    (x, y), (dx, dy) = tail, head - tail
    axes.arrow(x, y, dx, dy, width=0.025, length_includes_head=True, color=colour, label=label, zorder=2)
