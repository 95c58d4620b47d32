"""Runs a user's task file, and turns its mistakes into messages that point at a line."""

import hashlib
import runpy
import sys
import traceback
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nesterov.lab.compare.trainer import seed_everything
from nesterov.lab.errors import LabError, TaskError
from nesterov.lab.task import Task


@contextmanager
def open_task(path: Path) -> Iterator[tuple[Task, Callable[[], str]]]:
    """Yield the file's task, and a function that digests the code imported so far.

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
        task = runpy.run_path(str(path), run_name=path.stem + "_task").get("task")
        if not isinstance(task, Task):
            raise TaskError("it must assign a nesterov.lab.task.Task to the name `task`")
        yield task, lambda: _digest([absolute, *_imported_from(Path(folder))])
    except (Exception, SystemExit) as error:
        if explanation := _explain(error, path):
            raise LabError(explanation) from error
        raise
    finally:
        sys.path.remove(folder)
        sys.argv = arguments


def _imported_from(folder: Path) -> list[Path]:
    """The source of every module that was found through `folder`, which leaves out a virtual environment."""
    files = []
    for name, module in sorted(sys.modules.copy().items()):
        file, top = getattr(module, "__dict__", {}).get("__file__"), folder / name.partition(".")[0]
        if file and (Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top)):
            files.append(Path(file))
    return files


def _digest(files: list[Path]) -> str:
    lines = [line for file in files for line in file.read_bytes().removeprefix(BOM_UTF8).splitlines()]
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:12]


def _explain(error: BaseException, path: Path) -> str | None:
    """The error with the place of its cause, or None if the task is not to blame."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}\n    {(error.text or '').strip()}"
    cause = error.__cause__ if isinstance(error, TaskError) and error.__cause__ else error
    message = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(cause.__traceback__)):
        if Path(frame.filename) == path:
            return f"{path}:{frame.lineno}: {message}\n    {frame.line}"
    return f"{path}: {message}" if isinstance(error, TaskError) else None
