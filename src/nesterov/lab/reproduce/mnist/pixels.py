"""What counts as a set of images, whichever file it came from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]

SIDE = 28
PIXELS = SIDE**2
MOST_IMAGES = 1_000_000
IMAGE_SHAPES = ((SIDE, SIDE), (PIXELS,), (1, SIDE, SIDE), (SIDE, SIDE, 1))

# In grey levels. Fractions that were kept in half precision, or to three decimals, are off by less.
_ROUNDING = 0.13


def check_shape(shape: tuple[int, ...]) -> None:
    if shape[1:] not in IMAGE_SHAPES:
        raise ValueError(f"its images have shape {shape[1:]}, not {(SIDE, SIDE)}")
    if shape[0] > MOST_IMAGES:
        raise ValueError(f"its header claims {shape[0]:,} images; the limit is {MOST_IMAGES:,}")


def as_images(values: NDArray[Any]) -> Images:
    """Grey levels from 0 to 255, or from 0 to 1, as bytes."""
    if values.dtype.kind not in "buif":
        raise ValueError(f"its pixels are {values.dtype}, not real numbers")
    if values.dtype != np.uint8 and values.size:
        low, high = float(values.min()), float(values.max())
        if not 0 <= low <= high <= 255:
            raise ValueError(f"its pixels run from {low:g} to {high:g}, not from 0 to 255 or from 0 to 1")
        values = _grey_levels(values.astype(np.float32, copy=False), are_fractions=high <= 1)
    return values.astype(np.uint8, copy=False).reshape(len(values), SIDE, SIDE)


def _grey_levels(values: NDArray[np.float32], are_fractions: bool) -> NDArray[np.float32]:
    # Some well-known copies were divided by 256.
    for scale in (255, 256) if are_fractions else (1,):
        levels = (values * scale).round()
        if levels.max() <= 255 and np.abs(values * scale - levels).max() < _ROUNDING:
            return levels
    raise ValueError("its pixels are not among 256 grey levels; it looks rescaled or normalised")
