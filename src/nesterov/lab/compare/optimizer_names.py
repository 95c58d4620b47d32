"""Finds the optimizer class that a name stands for, and the name by which code refers to it."""

import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeGuard

import torch

import nesterov.torch
from nesterov.lab.errors import LabError

OptimizerClass = type[torch.optim.Optimizer]

_BASE_CLASSES = (torch.optim.Optimizer, nesterov.torch.FusedOptimizer)


def built_in_optimizers() -> dict[str, OptimizerClass]:
    """By lower-case name. Ours hide torch's."""
    return {
        name.lower(): value
        for module in (torch.optim, nesterov.torch)
        for name in module.__all__
        if _is_optimizer(value := getattr(module, name))
    }


def built_in_name(optimizer: type) -> str | None:
    for module in (nesterov.torch, torch.optim):
        if getattr(module, optimizer.__name__, None) is optimizer:
            return f"{module.__name__}.{optimizer.__name__}"
    return None


def own_optimizers(namespace: Mapping[str, object]) -> dict[str, OptimizerClass]:
    """The classes that a task file adds. Importing torch's Adam there does not change what `adam` means."""
    return {
        name: value
        for name, value in namespace.items()
        if _is_optimizer(value) and not (built_in_name(value) and name == value.__name__)
    }


def find_optimizer(
    name: str, built_in: Mapping[str, OptimizerClass], own: Mapping[str, OptimizerClass]
) -> tuple[str, OptimizerClass]:
    """The class's name in code, and the class."""
    if "." in name:
        return _import(name)
    spellings = [name] if name in own else [spelling for spelling in own if spelling.lower() == name.lower()]
    meanings = {own[spelling]: built_in_name(own[spelling]) or spelling for spelling in spellings}
    if len(meanings) > 1:
        raise LabError(f"{name} could be the task file's {' or '.join(spellings)}; spell it as the file does")
    if standard := built_in.get(name.lower()):
        full_name = built_in_name(standard) or name
        if meanings and standard not in meanings:
            raise LabError(
                f"{name} could be {full_name} or the task file's {spellings[0]}; "
                "write the first in full, or give the second another name in the file"
            )
        return full_name, standard
    if not meanings:
        names = ", ".join(sorted({*built_in, *map(str.lower, own)}))
        raise LabError(f"{name} is not an optimizer; give a class's full name or one of {names}")
    optimizer, spelling = meanings.popitem()
    return spelling, optimizer


def _import(name: str) -> tuple[str, OptimizerClass]:
    try:
        optimizer = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's module.
        raise LabError(f"cannot import the optimizer {name}: {type(error).__name__}: {error}") from error
    if not _is_optimizer(optimizer):
        raise LabError(f"{name} is not an optimizer; it must be a subclass of torch.optim.Optimizer")
    home = built_in_name(optimizer) or f"{optimizer.__module__}.{optimizer.__qualname__}"
    # A class that a function made cannot be imported by the name that it gives for itself.
    with suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(home) is optimizer:
            return home, optimizer
    return name, optimizer


def _is_optimizer(value: object) -> TypeGuard[OptimizerClass]:
    return isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and value not in _BASE_CLASSES
