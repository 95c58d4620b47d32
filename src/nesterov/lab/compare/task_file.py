"""Runs a user's task file, and turns its mistakes into messages that point at a line."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nesterov.lab.errors import LabError, TaskError
from nesterov.lab.task import Task
from nesterov.lab.task.seeds import seed_everything


@contextmanager
def open_task(path: Path) -> Iterator[tuple[Task, dict[str, object]]]:
    """Yield the file's task, and all the names that it defines or imports.

    Errors inside the block are traced to the file.
    """
    if not path.is_file() or path.suffix != ".py":
        raise LabError(f"{path} is not a Python file")
    # As under `python TASK.py`, the task can import the modules beside it, and is given no arguments.
    absolute, arguments = path.resolve(), sys.argv
    folder, sys.argv = str(absolute.parent), [str(path)]
    sys.path.insert(0, folder)
    try:
        # A random split made by the file must come out the same when the command resumes.
        seed_everything(0)
        namespace = runpy.run_path(str(path), run_name=path.stem + "_task")
        task = namespace.get("task")
        if not isinstance(task, Task):
            raise TaskError("it must assign a nesterov.lab.task.Task to the name `task`")
        yield task, namespace
    except (Exception, SystemExit) as error:
        if explanation := _explain(error, path):
            raise LabError(explanation) from error
        raise
    finally:
        sys.path.remove(folder)
        sys.argv = arguments


def _explain(error: BaseException, path: Path) -> str | None:
    """The error with the place of its cause, or None if the task is not to blame."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}\n    {(error.text or '').strip()}"
    causes = [error]
    while isinstance(causes[-1], LabError) and causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    message = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
    for cause in reversed(causes):
        for frame in reversed(traceback.extract_tb(cause.__traceback__)):
            if Path(frame.filename) == path:
                return f"{path}:{frame.lineno}: {message}\n    {frame.line}"
    return f"{path}: {message}" if isinstance(error, TaskError) else None
