"""An optimizer's state as a flat dict of arrays, which `np.savez` stores without pickle. See docs/numpy.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nesterov.rules import Rule

from ._fused import Slot
from ._memory import Array

FORMAT = 1


def _header(optimizer: str, rule: Rule) -> dict[str, Any]:
    return {"format": FORMAT, "optimizer": optimizer, "variant": rule.variant}


def _state_arrays(slots: Sequence[Slot]) -> dict[str, Array]:
    return {f"{slot.key}.{name}": array for slot in slots for name, array in slot.state.items()}


def write(optimizer: str, rule: Rule, lr: float, slots: Sequence[Slot]) -> dict[str, Array]:
    entries = {**_header(optimizer, rule), "lr": lr, **_state_arrays(slots)}
    return {name: np.array(value) for name, value in entries.items()}


def read(saved: Mapping[str, Any], optimizer: str, rule: Rule, slots: Sequence[Slot]) -> float:
    """Fill the slots' state and return the learning rate, or raise and change nothing."""
    header, targets = _header(optimizer, rule), {"lr": np.zeros(()), **_state_arrays(slots)}
    for name, expected in header.items():
        found = np.asarray(saved[name]).tolist() if name in saved else None
        if found != expected:
            raise ValueError(f"the checkpoint's {name} is {found!r}, but this optimizer reads {expected!r}")
    if differing := sorted((saved.keys() - header.keys()) ^ targets.keys()):
        raise ValueError(f"only one of the checkpoint and the optimizer has {', '.join(differing)}")

    values = {name: np.asarray(saved[name]) for name in targets}
    for name, target in targets.items():
        value = values[name]
        if value.shape != target.shape or not np.can_cast(value.dtype, target.dtype, "same_kind"):
            raise ValueError(
                f"{name} is {value.shape} {value.dtype} in the checkpoint, but {target.shape} {target.dtype} here"
            )
        limit = {"lr": np.finfo(float).max, "step": 2**53, "mu_product": 1}.get(name.rpartition(".")[2])
        if limit and not 0 <= value <= limit:
            raise ValueError(f"the checkpoint is damaged: its {name} is {value}")
    for name, target in targets.items():
        target[...] = values[name]
    return float(targets["lr"])
