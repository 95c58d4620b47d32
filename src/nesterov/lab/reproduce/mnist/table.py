"""Images in a CSV file: one to a row, perhaps with a label and under a header."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import IO

import numpy as np
from numpy.typing import NDArray

from nesterov.lab.reproduce.mnist.pixels import MOST_IMAGES, PIXELS, Images, as_images

_DELIMITERS = ",;\t| "
_LONGEST_LINE = 100_000
_MOST_TITLE_LINES = 100
_MOST_CLASSES = 100
# pixel0, 28x28, V1 and 783 name pixels. "Unnamed: 0" is what pandas calls an index that it has read back.
_PIXEL_NAME = re.compile(r"(?!unnamed).*\d", re.IGNORECASE)


def read_table(stream: IO[bytes]) -> Images:
    # Only digits matter, so a title's or a label's encoding does not.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
        start, first_row, delimiter = _first_wide_line(text)
        has_header = _is_header(first_row)
        rows = partial(_rows, text, start + has_header, delimiter)
        # Counting is far quicker than parsing.
        count = sum(1 for _ in islice(rows(), MOST_IMAGES + 1))
        if count > MOST_IMAGES:
            raise ValueError(f"it has more rows than the limit of {MOST_IMAGES:,} images")
        if not count:
            raise ValueError("it has a header but no images")
        columns = _number_columns(first_row, has_header)
        values = np.empty((count, len(columns)), np.float32)
        for row, (number, line) in enumerate(rows()):
            values[row] = _parse(number, line, delimiter, len(first_row), columns)
            if not np.isfinite(values[row]).all():
                raise ValueError(f"line {number} has a value that is not finite")
    return as_images(_without_labels(values))


def _lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    text.seek(0)
    return enumerate(iter(partial(text.readline, _LONGEST_LINE), ""), 1)


def _first_wide_line(text: IO[str]) -> tuple[int, list[str], str]:
    """The number, cells and delimiter of the line where the table begins, below any title."""
    for number, line in islice(_lines(text), _MOST_TITLE_LINES):
        delimiter = next((each for each in _DELIMITERS if line.count(each) >= PIXELS - 1), None)
        if delimiter and len(cells := _cells(line.removeprefix("# "), delimiter)) >= PIXELS:
            return number, cells, delimiter
    raise ValueError(f"it is not an IDX, NumPy or zip file, nor a table with {PIXELS} pixels in a row")


def _rows(text: IO[str], start: int, delimiter: str) -> Iterator[tuple[int, str]]:
    blank = f'{delimiter} "\n'
    return ((number, line) for number, line in _lines(text) if number >= start and line.lstrip(blank))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip(f"{delimiter} \n")], delimiter=delimiter, skipinitialspace=True))


def _is_header(cells: list[str]) -> bool:
    """Names, or the numbers that pandas gives to columns without any."""
    return sum(map(_is_number, cells)) < PIXELS / 2 or (str(PIXELS - 1) in cells and str(PIXELS - 2) in cells)


def _number_columns(first_row: list[str], has_header: bool) -> list[int]:
    """The pixels' columns, and the label's too if no name tells it from them."""
    named = [column for column, name in enumerate(first_row) if _PIXEL_NAME.fullmatch(name.strip())]
    if has_header and len(named) == PIXELS:
        # Some tools sort columns by name, which puts pixel10 before pixel2.
        return sorted(named, key=lambda column: [int(digits) for digits in re.findall(r"\d+", first_row[column])])
    if has_header and len(named) == PIXELS + 1:
        return named
    if has_header and len(named) > PIXELS / 2:
        raise ValueError(f"its header names {len(named):,} pixels, not {PIXELS}")
    if len(first_row) > PIXELS + 1:
        raise ValueError(f"it has {len(first_row):,} columns, and no header that says which {PIXELS} are pixels")
    return list(range(len(first_row)))


def _parse(number: int, line: str, delimiter: str, width: int, columns: list[int]) -> list[float]:
    cells = _cells(line, delimiter)
    if not columns[-1] < len(cells) <= width:
        raise ValueError(f"the table has {width:,} columns, but line {number} has {len(cells):,}")
    try:
        return [float(cells[column]) for column in columns]
    except ValueError:
        column = next(column for column in columns if not _is_number(cells[column]))
        raise ValueError(f"line {number} has {cells[column]!r} in column {column + 1}, not a number") from None


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _without_labels(values: NDArray[np.float32]) -> NDArray[np.float32]:
    first, last = _looks_like_labels(values[:, 0]), _looks_like_labels(values[:, -1])
    if values.shape[1] == PIXELS:
        if first or last:
            raise ValueError(f"its rows seem to hold a label and only {PIXELS - 1} pixels")
        return values
    if first == last:
        raise ValueError("the label could be its first column or its last; add a header that names one `label`")
    return values[:, 1:] if first else values[:, :-1]


def _looks_like_labels(column: NDArray[np.float32]) -> bool:
    """The column's other end is a corner of the image, which is nearly always blank."""
    return bool(np.mean(column != 0) > 0.1 and np.isin(column, range(_MOST_CLASSES)).all())
