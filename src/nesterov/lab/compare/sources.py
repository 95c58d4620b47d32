"""Digests of the code behind an experiment, by which an edit is noticed."""

import hashlib
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

_LIBRARIES = ("nesterov", "torch")


@dataclass(frozen=True)
class Sources:
    """One digest of the task file with the modules beside it, and one for each module that matters."""

    whole: str
    modules: dict[str, str] = field(default_factory=dict)


def read_sources(task_file: Path, optimizers: Iterable[type]) -> Sources:
    """The task file, what has been imported from beside it, and the optimizers' modules wherever they lie."""
    files = _imported_files()
    beside = {name: file for name, file in files.items() if _was_found_in(task_file.parent, name, file)}
    ancestors = {ancestor for optimizer in optimizers for ancestor in optimizer.__mro__}
    homes = {ancestor.__module__ for ancestor in ancestors}
    # A class that a function made gives that function's module as its own, so look for who holds it too.
    made = [optimizer for optimizer in ancestors if not _holds(optimizer.__module__, optimizer)]
    elsewhere = {
        name: file
        for name, file in files.items()
        if name.partition(".")[0] not in (*_LIBRARIES, *sys.stdlib_module_names)
        and (name in homes or any(_holds(name, optimizer) for optimizer in made))
    }
    modules = {task_file.name: task_file} | beside | elsewhere
    return Sources(_digest([task_file, *beside.values()]), {name: _digest([file]) for name, file in modules.items()})


def _imported_files() -> dict[str, Path]:
    files = {name: _namespace(name).get("__file__") for name in sorted(sys.modules)}
    return {name: Path(file) for name, file in files.items() if isinstance(file, str) and Path(file).is_file()}


def _namespace(module: str) -> dict[str, object]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _holds(module: str, optimizer: type) -> bool:
    return any(value is optimizer for value in _namespace(module).values())


def _was_found_in(folder: Path, module: str, file: Path) -> bool:
    """Stricter than lying under `folder`, which may hold a virtual environment."""
    top = folder / module.partition(".")[0]
    return file == top.with_suffix(".py") or file.is_relative_to(top)


def _digest(files: list[Path]) -> str:
    lines = [line for file in files for line in file.read_bytes().removeprefix(BOM_UTF8).splitlines()]
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:12]
