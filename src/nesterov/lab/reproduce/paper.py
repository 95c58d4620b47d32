"""The experiment of Dozat (2016): its task and its optimizers' settings."""

from dataclasses import replace

import numpy as np
import torch

from nesterov.lab.compare.lineup import Preset
from nesterov.lab.errors import LabError
from nesterov.lab.reproduce.autoencoder import Autoencoder
from nesterov.lab.reproduce.mnist import Images
from nesterov.lab.task import Task

MU, NU, EPSILON = 0.975, 0.999, 1e-8
# Raise this when a change to the task alters its results, so that stored runs do not mix with new ones.
REVISION = "revision 1"
FEWEST_IMAGES = 5
MOST_VALIDATION_IMAGES = 10_000

_MOMENTS = {"betas": (MU, NU), "eps": EPSILON}
_PAPER = {"variant": "paper"}

_PRESETS = [
    Preset("SGD", "SGD", {"lr": 0.2, **_PAPER}),
    Preset("Momentum", "SGD", {"lr": 0.5, "momentum": MU, **_PAPER}),
    Preset("NAG", "SGD", {"lr": 0.5, "momentum": MU, "nesterov": True, **_PAPER}),
    Preset("RMSProp", "RMSprop", {"lr": 0.001, "alpha": NU, "eps": EPSILON, **_PAPER}),
    Preset("Adam", "Adam", {"lr": 0.002, **_MOMENTS, **_PAPER}),
    Preset("Nadam", "NAdam", {"lr": 0.002, **_MOMENTS, **_PAPER}),
    # The paper did not run these. Their rates are our starting points for a search.
    Preset("NAdamW", "NAdamW", {"lr": 0.002, **_MOMENTS}),
    Preset("NAdamax", "NAdamax", {"lr": 0.005, **_MOMENTS, **_PAPER}),
    Preset("EGD", "EGD", {"lr": 0.01, "momentum": MU, "nesterov": True}),
    Preset("Muon", "Muon", {"lr": 0.003}),
]


def presets(tune: bool) -> dict[str, Preset]:
    """The optimizers by lower-case name: at the paper's rates, or within a factor of ten of them."""
    return {preset.label.lower(): _widen(preset) if tune else preset for preset in _PRESETS}


def _widen(preset: Preset) -> Preset:
    lr = preset.options["lr"]
    return replace(preset, options=preset.options | {"lr": (round(lr / 10, 12), round(lr * 10, 12))})


def autoencoder_task(images: Images, limit: int | None = None) -> Task:
    """Reconstruct `limit` of the images, of which a fifth, and at most 10,000, are held out."""
    # Some sources are sorted by label. RandomState's stream, unlike Generator's, never changes.
    chosen = images[np.random.RandomState(0).permutation(len(images))[:limit]]
    if len(chosen) < FEWEST_IMAGES:
        raise LabError(f"training and validation need at least {FEWEST_IMAGES} images, not {len(chosen)}")
    pixels = torch.from_numpy(chosen).unsqueeze(1) / 255
    held_out = min(len(pixels) // FEWEST_IMAGES, MOST_VALIDATION_IMAGES)
    validation, train = pixels[:held_out], pixels[held_out:]
    return Task(
        model=Autoencoder,
        train=(train, train),
        validation=(validation, validation),
        loss=torch.nn.functional.mse_loss,
        batch_size=128,
    )
