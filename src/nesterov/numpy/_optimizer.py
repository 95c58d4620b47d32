"""The base of every optimizer here."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nesterov._limits import require_non_negative, require_schedule
from nesterov.kernels.buffers import Buffers
from nesterov.kernels.step import Step
from nesterov.rules import Hyper
from nesterov.schedules import checked_momentum

from . import _checkpoint
from ._fused import Slot, bind
from ._memory import Array

Weights: TypeAlias = Array | Iterable[Array] | Mapping[str, Array]
MomentumSchedule: TypeAlias = Callable[[int], float] | None


class Optimizer:
    """Updates `params` in place: one array, a list of arrays or a dict of arrays.

    Arguments and defaults are those of the class of the same name in `nesterov.torch`. `variant` says whose
    formula to follow. `momentum_schedule` is a function from the step t = 1, 2, ... to μ_t. Of all the
    settings, `lr` alone can be assigned later.
    """

    def __init__(self, params: Weights, program: Step, hyper: Hyper, schedule: MomentumSchedule) -> None:
        hyper = Hyper(*map(float, hyper))
        require_non_negative(**hyper._asdict())
        require_schedule(schedule)
        self._single = isinstance(params, np.ndarray)
        self._named = isinstance(params, Mapping)
        weights = self._keyed(params)
        if not weights:
            raise ValueError("there are no weights to optimize")
        if len(set(map(str, weights))) < len(weights):
            raise ValueError("two weights have names that read the same, so their saved state would collide")

        self._program, self._schedule, self._numbers = program, schedule, np.array(hyper)
        buffers = Buffers(program.rule, always_count=True)
        self._slots = [Slot(key, weight, buffers) for key, weight in weights.items()]
        self._copied = [slot for slot in self._slots if not slot.in_place]
        self._batches = bind(program, self._slots, dict(zip(Hyper._fields, self._numbers[:, None], strict=True)))
        self._lock = threading.Lock()  # the kernel runs without the GIL

    def _keyed(self, arrays: Any) -> dict[Any, Any]:
        return dict(arrays) if self._named else dict(enumerate([arrays] if self._single else arrays))

    def _arranged(self, arrays: list[Array]) -> Any:
        """One array for each weight, in the form in which the weights were given."""
        if self._named:
            return {slot.key: array for slot, array in zip(self._slots, arrays, strict=True)}
        return arrays[0] if self._single else arrays

    @property
    def params(self) -> Any:
        return self._arranged([slot.weight for slot in self._slots])

    @property
    def _hyper(self) -> Hyper:
        return Hyper(*self._numbers.tolist())

    @property
    def lr(self) -> float:
        return float(self._hyper.lr)

    @lr.setter
    def lr(self, lr: float) -> None:
        require_non_negative(lr=float(lr))
        self._numbers[0] = lr

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr" and not name.startswith("_"):
            raise AttributeError(f"assigning {name} would have no effect; only lr can change between steps")
        super().__setattr__(name, value)

    def step(self, grads: Any) -> None:
        """Take one step. `grads` has the form of `params`, with None for any weight that sits this step out."""
        with self._lock:
            if self._schedule is not None:
                self._stage_momenta(self._schedule)
            if self._single:
                self._slots[0].stage(grads)
            else:
                grads = self._listed(grads)
                for slot, grad in zip(self._slots, grads, strict=True):
                    slot.stage(grad)
            for slot in self._copied:
                slot.dense[...] = slot.view
            for batch in self._batches:
                batch.run()
            for slot in self._copied:
                slot.view[...] = slot.dense

    def _listed(self, grads: Any) -> Sequence[Any]:
        """A new list, which keeps the gradients alive while the kernel reads them."""
        if isinstance(grads, np.ndarray) or isinstance(grads, Mapping) != self._named:
            form = "dict" if self._named else "list"
            raise TypeError(f"the weights are a {form}, so the gradients must be too, not a {type(grads).__name__}")
        if self._named:
            if differing := grads.keys() ^ {slot.key for slot in self._slots}:
                raise ValueError(f"only one of the weights and the gradients has {sorted(differing, key=str)}")
            return [grads[slot.key] for slot in self._slots]
        listed = list(grads)
        if len(listed) != len(self._slots):
            raise ValueError(f"there are {len(self._slots)} weights, but {len(listed)} gradients")
        return listed

    def _stage_momenta(self, schedule: Callable[[int], float]) -> None:
        steps = [int(slot.state["step"]) + 1 for slot in self._slots]
        momenta = {t: (checked_momentum(schedule, t), checked_momentum(schedule, t + 1)) for t in set(steps)}
        for slot, t in zip(self._slots, steps, strict=True):
            slot.momenta[:] = momenta[t]

    def state_dict(self) -> dict[str, Array]:
        """A copy of the state and the learning rate. Save it with `np.savez(path, **optimizer.state_dict())`."""
        with self._lock:
            return _checkpoint.write(type(self).__name__, self._program.rule, self.lr, self._slots)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take what `state_dict` or `np.load` returned. If it does not fit, raise and change nothing."""
        with self._lock:
            self.lr = _checkpoint.read(saved, type(self).__name__, self._program.rule, self._slots)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy must not inherit addresses, so it is built afresh."""
        return self.params, self._program, self._hyper, self._schedule, self.state_dict()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, saved = state
        Optimizer.__init__(self, *arguments)
        self.load_state_dict(saved)
