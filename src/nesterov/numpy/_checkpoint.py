"""An optimizer's state as a flat dict of arrays, which `np.savez` stores without pickle. See docs/numpy.md."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nesterov.rules import Range, Scalar

from ._memory import Array
from ._slot import Slot

FORMAT = 1


def _state_arrays(slots: Sequence[Slot]) -> dict[str, Array]:
    return {f"{slot.key}.{name}": array for slot in slots for name, array in slot.state.items()}


def write(header: Mapping[str, Any], lr: float, slots: Sequence[Slot]) -> dict[str, Array]:
    entries = {"format": FORMAT, **header, "lr": float(lr), **_state_arrays(slots)}
    return {name: np.array(value) for name, value in entries.items()}


def read(
    saved: Mapping[str, Any], header: Mapping[str, Any], slots: Sequence[Slot], scalars: Mapping[str, Scalar]
) -> tuple[float, list[Callable[[], object]]]:
    """The learning rate, and functions that fill the slots' state. If it does not fit, raise."""
    header, targets = {"format": FORMAT, **header}, {"lr": np.zeros(()), **_state_arrays(slots)}
    ranges = {"lr": Range(0, excludes_high=True), "step": Range(0, 2**53), **{n: s.limits for n, s in scalars.items()}}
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
        if (limits := ranges.get(name.rpartition(".")[2])) and float(value) not in limits:
            raise ValueError(f"the checkpoint is damaged: its {name} is {value}")
    return float(values["lr"]), [partial(np.copyto, target, values[name]) for name, target in targets.items()]
