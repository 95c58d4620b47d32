"""Weights of one dtype, stepped together: by the CPU kernel, or by NumPy if no kernel can be compiled."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nesterov import _fallbacks
from nesterov.kernels import cpu
from nesterov.kernels.formula import setting
from nesterov.kernels.graph import GAIN, PRESENT, WORKSPACE, graph_of
from nesterov.kernels.namespace import SIZE
from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.step import Step
from nesterov.kernels.tracing import outline

from ._evaluation import evaluate
from ._memory import Array, Footprint, flat
from ._slot import Slot

_BYTES_PER_THREAD = 1 << 20  # with less, waking a Python thread costs more than it saves
_CPU_KERNELS = "its cpu kernels"


def calls_for(program: Step, slots: Sequence[Slot], functions: Mapping[str, Any]) -> list["Call"]:
    written, by_dtype = Footprint({slot.key: slot.view for slot in slots}), defaultdict(list)
    for ordinal, slot in enumerate(slots):
        slot.avoid(written)
        by_dtype[slot.dense.real.dtype.name].append((ordinal, slot))
    applied = functions.get(outline(program.formula).applies or "")
    return [_call(program, dict(members), applied, dtype) for dtype, members in by_dtype.items()]


def _call(program: Step, slots: dict[int, Slot], applied: Any, dtype: str) -> "Call":
    if _CPU_KERNELS not in _fallbacks.failed and (dtype != "float16" or cpu.supports_float16()):
        try:
            return _KernelCall(program, slots, applied)
        except (OSError, ImportError, RuntimeError) as error:
            _fallbacks.give_up(_CPU_KERNELS, error)
    return _PlainCall(program, slots, applied)


def allowed_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdigit() and int(asked) else cores


class Call(ABC):
    is_native = False

    def __init__(self, program: Step, slots: dict[int, Slot], applied: Callable[[Array], Array] | None) -> None:
        self._slots, self._applied, self._settings = [*slots.values()], applied, program.formula.settings()
        self._columns = [slot.operands() for slot in self._slots]
        self._lengths = [flat(slot.dense).size for slot in self._slots]
        self._numbers: dict[Operand, list[Any]] = {
            Operand("ordinal", "float64", Scope.NUMBER): [*slots],
            SIZE: self._lengths,
            **{operand: [0] * len(slots) for operand in outline(program.formula).calls},
        }
        grad = Operand("grad", np.finfo(self._slots[0].grad_dtype).dtype.name, Scope.ELEMENT)
        if applied:
            self._workspace, self._numbers[GAIN] = grad._replace(name=WORKSPACE), [1] * len(slots)
            for slot, column in zip(self._slots, self._columns, strict=True):
                column[self._workspace] = np.zeros_like(slot.dense, slot.grad_dtype)
        self._graph = graph_of(program, (grad, PRESENT, *self._columns[0], *self._numbers, *self._settings))

    def next_steps(self) -> list[int]:
        return [int(slot.state["step"]) + 1 for slot in self._slots]

    def _apply(self) -> None:
        for slot, column in zip(self._slots, self._columns, strict=True):
            if self._applied and slot.is_present():
                given = column[self._workspace]
                if np.shape(result := self._applied(given)) != given.shape:
                    raise ValueError(
                        f"the function of xp.apply was given {given.shape} and returned {np.shape(result)}"
                    )
                given[...] = result

    @abstractmethod
    def settings_writer(self, numbers: list[float]) -> Callable[[], object]: ...

    @abstractmethod
    def rate_writer(self, lr: float) -> Callable[[], object]: ...

    @abstractmethod
    def set_numbers(self, numbers: Mapping[str, list[float]]) -> None: ...

    @abstractmethod
    def prepared(self) -> Callable[[], object]:
        """Do what writes to no weight or state, and return a function that does the rest."""


class _KernelCall(Call):
    """The addresses of weights and state are read once, from arrays that only this package holds."""

    def __init__(self, program: Step, slots: dict[int, Slot], applied: Callable[[Array], Array] | None) -> None:
        super().__init__(program, slots, applied)
        useful_threads = max(1, sum(slot.dense.nbytes for slot in self._slots) // _BYTES_PER_THREAD)
        threads = min(allowed_threads(), useful_threads)
        self._batch = cpu.CpuBatch(self._graph, self._lengths, [0] * len(slots), cpu.PYTHON_TEAM, threads)
        table, (*self._earlier, last) = self._batch.table, self._graph.passes
        for operand in self._columns[0]:
            table[operand.name] = [column[operand].ctypes.data for column in self._columns]
        for operand, numbers in self._numbers.items():
            table[operand.name] = numbers
        for column, slot in enumerate(self._slots):
            slot.join(table.cell("grad", column), table.cell(PRESENT.name, column))
        self._copied, self._launch = [slot for slot in self._slots if not slot.in_place], self._batch.launcher(last)
        self.is_native = self._batch.is_native and not self._copied

    def settings_writer(self, numbers: list[float]) -> Callable[[], object]:
        return partial(self._batch.table.write_settings, *numbers)

    def rate_writer(self, lr: float) -> Callable[[], object]:
        place = self._settings.index(setting("lr")) - len(self._settings)
        return partial(self._batch.table.cells.view(np.float64).__setitem__, place, lr)

    def set_numbers(self, numbers: Mapping[str, list[float]]) -> None:
        for name, values in numbers.items():
            self._batch.table[name] = values

    def prepared(self) -> Callable[[], object]:
        for slot in self._copied:
            slot.dense[...] = slot.view
        for one_pass in self._earlier:
            self._batch.run(one_pass)
            if one_pass.stores:
                self._apply()
        return self._launch_and_copy_back if self._copied else self._launch

    def _launch_and_copy_back(self) -> None:
        self._launch()
        for slot in self._copied:
            slot.view[...] = slot.dense


class _PlainCall(Call):
    def __init__(self, program: Step, slots: dict[int, Slot], applied: Callable[[Array], Array] | None) -> None:
        super().__init__(program, slots, applied)
        self._values: dict[str, Any] = {operand.name: numbers for operand, numbers in self._numbers.items()}
        self._setting_values: dict[str, float] = {}

    def settings_writer(self, numbers: list[float]) -> Callable[[], object]:
        return partial(self._setting_values.update, zip([o.name for o in self._settings], numbers, strict=True))

    def rate_writer(self, lr: float) -> Callable[[], object]:
        return partial(self._setting_values.__setitem__, setting("lr").name, lr)

    def set_numbers(self, numbers: Mapping[str, list[float]]) -> None:
        self._values.update(numbers)

    def prepared(self) -> Callable[[], object]:
        inputs = {place: self._inputs(place) for place, slot in enumerate(self._slots) if slot.is_present()}
        for one_pass in self._graph.passes[:-1]:
            for own in inputs.values():
                evaluate(one_pass, own)
            if one_pass.stores:
                self._apply()
        return partial(self._finish, inputs)

    def _inputs(self, place: int) -> dict[str, Any]:
        slot = self._slots[place]
        slot.dense[...] = slot.view
        memory = {
            o.name: flat(array) if o.scope == Scope.ELEMENT else array for o, array in self._columns[place].items()
        }
        numbers = {name: float(values[place]) for name, values in self._values.items()}
        return {**memory, **numbers, **self._setting_values, "grad": flat(slot.copied_grad()), PRESENT.name: 1.0}

    def _finish(self, inputs: dict[int, dict[str, Any]]) -> None:
        for place, own in inputs.items():
            evaluate(self._graph.passes[-1], own)
            self._slots[place].view[...] = self._slots[place].dense
