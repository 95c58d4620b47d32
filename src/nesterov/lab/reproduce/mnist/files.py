"""Finds the training images under a path. A file's content decides how it is read, whatever its name."""

import bz2
import csv
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from nesterov.lab.errors import LabError
from nesterov.lab.reproduce.mnist.arrays import npy_shape, read_idx, read_npy
from nesterov.lab.reproduce.mnist.pixels import IMAGE_SHAPES, Images
from nesterov.lab.reproduce.mnist.table import read_table

# A zip file is searched as a folder is, and an npz file is a zip file of arrays.
Place = Path | zipfile.Path

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNREADABLE = {
    rb"\x80[\x02-\x05]": "a pickle, which could run code; save its images with numpy.save",
    rb"PAR1": "a Parquet file; save its images with numpy.save",
    rb"\x89HDF": "an HDF5 file; save its images with numpy.save",
    rb"MATLAB": "a MATLAB file; save its images with numpy.save",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; save it as UTF-8",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
    rb".{257}ustar": "a tar archive; unpack it",
}
# zipfile raises RuntimeError for a password or an unknown compression.
_READING_ERRORS = (OSError, EOFError, ValueError, MemoryError, RuntimeError)
_FORMAT_ERRORS = (zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error)
_HEAD_BYTES = 512

# In order of preference, for a folder that holds several forms.
_NAMES = [
    re.compile(rf"{name}(\.gz|\.bz2|\.xz)?", re.IGNORECASE)
    for name in (
        r".*train.images([-._]idx3.ubyte)?( \(\d+\))?",
        r".*(train|mnist).*\.np[yz]",
        r".*(train|mnist).*\.[ct]sv",
        r".*(ubyte|\.np[yz]|\.zip)",
        r".*\.[ct]sv",
    )
]
# The later patterns are guesses, which any file that is named for its content beats.
_LAST_NAMED_FORM = 2
_NOT_TRAINING_IMAGES = re.compile(r"(?<![a-z])(test|t10k|val(?!ue))|label", re.IGNORECASE)
_DEEPEST_FOLDER = 4
_DEEPEST_WRAPPING = 4


def read(path: Path) -> Images:
    """The training images in a file, a folder or an archive."""
    return _read_place(path, wrappings=0)


def _read_place(place: Place, wrappings: int) -> Images:
    with _naming(place):
        if not place.is_dir():
            with place.open("rb") as stream:
                return _read_stream(stream, str(place), wrappings)
        first, *others = _training_files(place)
        images = _read_place(first, wrappings)
        for other in others:
            if not np.array_equal(images, _read_place(other, wrappings)):
                raise ValueError(f"it holds several data sets; give {first} or {other} on its own")
        return images


def _read_stream(stream: IO[bytes], name: str, wrappings: int) -> Images:
    if wrappings > _DEEPEST_WRAPPING:
        raise ValueError("it has too many archives inside one another")
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    if not head:
        raise ValueError("it is empty")
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            with decompress(stream) as plain:
                return _read_stream(plain, name, wrappings + 1)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(stream) as archive:
            archive.filename = name
            return _read_place(zipfile.Path(archive), wrappings + 1)
    if head.startswith(b"\0\0"):
        return read_idx(stream)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return read_npy(stream)
    for pattern, kind in _UNREADABLE.items():
        if re.match(pattern, head, re.DOTALL):
            raise ValueError(f"it is {kind}")
    return read_table(stream)


def _training_files(root: Place) -> list[Place]:
    """The files with the best claim to be the training images. Those at the top hide those in folders."""
    claims = [
        ((form > _LAST_NAMED_FORM, depth > 0, form), file)
        for depth, file in _walk(root, depth=0)
        if (form := _form(file)) is not None
    ]
    if not claims:
        raise ValueError(f"it holds no IDX, NumPy or CSV file of 28 x 28 training images{_listing(root)}")
    best = min(claim for claim, _ in claims)
    return [file for claim, file in claims if claim == best]


def _walk(folder: Place, depth: int) -> Iterator[tuple[int, Place]]:
    children: list[Place] = list(folder.iterdir())
    for child in sorted(children, key=str):
        # macOS adds a hidden twin of each file to its archives.
        if child.name.startswith((".", "__MACOSX")):
            continue
        if child.is_file():
            yield depth, child
        elif child.is_dir() and depth < _DEEPEST_FOLDER:
            yield from _walk(child, depth + 1)


def _form(file: Place) -> int | None:
    """The file's place in `_NAMES`, if it could hold the training images."""
    form = next((form for form, name in enumerate(_NAMES) if name.fullmatch(file.name)), None)
    if form is None or _NOT_TRAINING_IMAGES.search(file.name):
        return None
    if file.name.lower().endswith(".npy"):
        with _naming(file), file.open("rb") as stream:
            return form if npy_shape(stream)[1:] in IMAGE_SHAPES else None
    return form


def _listing(folder: Place) -> str:
    names = sorted(child.name for child in folder.iterdir())
    return f", only {', '.join(names[:5])}{', ...' if names[5:] else ''}" if names else ""


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    try:
        yield
    except (*_READING_ERRORS, *_FORMAT_ERRORS) as error:
        cause = getattr(error, "strerror", None) or error
        raise LabError(f"cannot read {str(place).rstrip('/')}: {cause}") from error
