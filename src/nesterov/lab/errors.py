"""The exceptions that the command line shows as a message and not as a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class LabError(Exception):
    """A mistake in what the user gave us. The message names the cause."""


class TaskError(LabError):
    """A mistake in a task. The reader of task files adds where it was made."""


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn whatever the task's own code raises into a `TaskError`."""
    try:
        yield
    except Exception as error:
        raise TaskError(f"{culprit}: {type(error).__name__}: {error}") from error
