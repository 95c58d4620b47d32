"""Writes output files whole or not at all, so that a full disk or a kill never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nesterov.lab.errors import LabError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. That file takes the place of `path` once the block has succeeded."""
    target = path.resolve()
    try:
        # In a folder of its own the draft has the usual permissions, and the suffix that chooses a format.
        with TemporaryDirectory(prefix=".draft-", dir=target.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            # Some file systems report a full disk only here.
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror or error}") from error
