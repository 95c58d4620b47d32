"""The picture of what each trained autoencoder makes of some digits."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from nesterov.lab.compare.figures import styled
from nesterov.lab.compare.standings import Standing


def reconstructions(originals: ArrayLike, standings: list[Standing]) -> Figure:
    """A row of images, and under it what each contestant's first seed made of them."""
    rows = {"Original": originals} | {label: each.runs[0].outputs for each, label, _ in styled(standings)}
    figure = Figure(figsize=(8, 0.8 * len(rows)))
    for axes, (label, images) in zip(figure.subplots(len(rows), gridspec_kw={"hspace": 0}), rows.items(), strict=True):
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
        if images is None:
            axes.text(0.5, 0.5, "diverged", ha="center", va="center")
        else:
            axes.imshow(np.hstack(list(np.asarray(images)[:, 0])), cmap="gray_r", vmin=0, vmax=1)
    return figure
