"""Finds objects that hold an optimizer or its parameters, to which nothing leads back from those."""

import gc
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn


def live_instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    kinds = {*filter(is_wanted, set(map(type, objects)))}
    return [each for each in objects if type(each) in kinds]


def owner_of(params: Collection[Tensor]) -> nn.Module | None:
    """The smallest module that has all these parameters."""
    wanted = {*map(id, params)}
    modules = live_instances(lambda kind: nn.Module in type.mro(kind))
    owners = [module for module in modules if wanted <= _parameters_of(module)]
    return min(owners, key=lambda module: len([*module.modules()]), default=None)


def _parameters_of(module: nn.Module) -> set[int]:
    try:
        return {id(param) for _, param in nn.Module.named_parameters(module)}
    except AttributeError:  # its constructor has not run, or has failed
        return set()
