"""Images in binary arrays: the original IDX files, and NumPy's."""

import struct
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nesterov.lab.reproduce.mnist.pixels import PIXELS, SIDE, Images, as_images, check_shape

_IDX_HEADER = struct.Struct(">4I")
_IDX_IMAGES_MAGIC = 0x803


def read_idx(stream: IO[bytes]) -> Images:
    header = stream.read(_IDX_HEADER.size)
    if len(header) < _IDX_HEADER.size:
        raise ValueError("it is too short to be an IDX file of images")
    magic, count, height, width = _IDX_HEADER.unpack(header)
    if magic != _IDX_IMAGES_MAGIC:
        raise ValueError(f"it is not an IDX file of images, but perhaps of labels (it starts {header[:4].hex(' ')})")
    check_shape((count, height, width))
    pixels = stream.read(count * PIXELS)
    if len(pixels) < count * PIXELS:
        raise ValueError(f"its header claims {count:,} images but it holds {len(pixels) // PIXELS:,}")
    # Reading to the end also makes gzip verify its checksum.
    if stream.read(1):
        raise ValueError(f"it holds more than the {count:,} images that its header claims")
    return np.frombuffer(pixels, np.uint8).reshape(count, SIDE, SIDE)


def read_npy(stream: IO[bytes]) -> Images:
    check_shape(npy_shape(stream))
    stream.seek(0)
    return as_images(npy.read_array(stream))


def npy_shape(stream: IO[bytes]) -> tuple[int, ...]:
    """Reads the header alone."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape: tuple[int, ...] = read_header(stream)[0]
    return shape
