"""The base of every optimizer here: the one adapter from a rule to NumPy arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from nesterov._classes import made_class, require_rule, signature_of
from nesterov.kernels.buffers import Buffers
from nesterov.kernels.formula import split
from nesterov.kernels.step import Step
from nesterov.kernels.tracing import called, outline
from nesterov.kernels.whole import ProcessLock, holding_signals, natively
from nesterov.rules import Rule, look_ahead

from . import _checkpoint, _pickles
from ._calls import Call, calls_for
from ._memory import Array
from ._slot import Slot

Weights: TypeAlias = Array | Iterable[Array] | Mapping[str, Array]
MomentumSchedule: TypeAlias = Callable[[int], float] | None


class Optimizer:
    """Updates `params` in place: one array, a list of arrays or a dict of arrays.

    Arguments and defaults are those of the class of the same name in `nesterov.torch`. `variant` says whose
    formula to follow. `momentum_schedule` is a function from the step t = 1, 2, ... to μ_t. `look_ahead_decay`
    is 0.99 unless it is given. `state_dtype` is "bfloat16" or "int8" for moments that take less memory.
    Of all the settings, `lr` alone can be assigned later.
    """

    _rule: ClassVar[Rule]

    def __init__(self, params: Weights, maximize: bool = False, state_dtype: Any = None, **keywords: Any) -> None:
        rule, keywords = look_ahead.as_asked(self._rule, keywords)
        rule.check(keywords)
        if not isinstance(maximize, int | np.bool_):
            raise TypeError(f"maximize must be True or False, not {maximize!r}")
        self._single, self._named = isinstance(params, np.ndarray), isinstance(params, Mapping)
        weights = self._keyed(params)
        if not weights:
            raise ValueError("there are no weights to optimize")
        if len(set(map(str, weights))) < len(weights):
            raise ValueError("two weights have names that read the same, so their saved state would collide")

        self._keywords, self._maximize = {**rule.defaults, **keywords}, bool(maximize)
        self._formula, numbers, self._functions = split(rule, keywords)
        self._calls_functions = bool(outline(self._formula).calls)
        self._state_dtype = state_dtype if isinstance(state_dtype, str | None) else np.dtype(state_dtype).name
        buffers = Buffers(self._formula, self._state_dtype)
        self._slots = [Slot(key, weight, buffers) for key, weight in weights.items()]
        self._calls: list[Call] = calls_for(Step(self._formula, self._maximize), self._slots, self._functions)
        self._is_native = all(call.is_native for call in self._calls)
        self._lock = ProcessLock()  # the kernel runs without the GIL
        self._set_numbers(numbers)

    def _set_numbers(self, numbers: Sequence[Any]) -> None:
        floats = [float(np.asarray(number).item()) for number in numbers]
        natively([call.settings_writer(floats) for call in self._calls])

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
    def lr(self) -> float:
        if "lr" not in self._keywords:
            raise AttributeError(f"{self._rule.__name__} has no keyword lr")
        return float(self._keywords["lr"])

    @lr.setter
    def lr(self, lr: float) -> None:
        self.lr  # noqa: B018  (it raises if the rule has none)
        self._rule.keywords["lr"].check(lr := float(lr))
        with self._lock():
            natively([*(call.rate_writer(lr) for call in self._calls), partial(self._keywords.update, lr=lr)])

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr" and not name.startswith("_"):
            raise AttributeError(f"assigning {name} would have no effect; only lr can change between steps")
        super().__setattr__(name, value)

    def step(self, grads: Any) -> None:
        """Take one step. `grads` has the form of `params`, with None for any weight that sits this step out."""
        with self._lock():
            if self._single:
                self._slots[0].stage(grads)
            else:
                grads = self._listed(grads)
                for slot, grad in zip(self._slots, grads, strict=True):
                    slot.stage(grad)
            if self._calls_functions:
                for call in self._calls:
                    call.set_numbers(called(self._formula, self._functions, call.next_steps()))
            if self._is_native and len(self._calls) == 1:
                self._calls[0].prepared()()
            else:
                writes = [call.prepared() for call in self._calls]
                natively(writes) if self._is_native else holding_signals(partial(natively, writes))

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

    def _header(self) -> dict[str, Any]:
        header = {"optimizer": type(self).__name__, "variant": self._keywords.get("variant") or ""}
        if self._state_dtype:
            header["state_dtype"] = self._state_dtype
        return header | {f"{slot.key}.block_order": slot.block_order for slot in self._slots if slot.block_order}

    def state_dict(self) -> dict[str, Array]:
        """A copy of the state and the learning rate. Save it with `np.savez(path, **optimizer.state_dict())`."""
        with self._lock():
            return _checkpoint.write(self._header(), self._keywords.get("lr", 0.0), self._slots)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take what `state_dict` or `np.load` returned. If it does not fit, raise and change nothing."""
        with self._lock():
            lr, writes = _checkpoint.read(saved, self._header(), self._slots, Buffers(self._formula).scalars)
            if "lr" in self._keywords:
                writes.append(partial(setattr, self, "lr", lr))
            holding_signals(partial(natively, writes))

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not inherit addresses, so it is built afresh."""
        return {
            "params": self.params,
            "maximize": self._maximize,
            "keywords": self._keywords | {"state_dtype": self._state_dtype},
            "state": self.state_dict(),
        }

    def __setstate__(self, stored: Any) -> None:
        stored = _pickles.from_format_1(self._rule, *stored) if isinstance(stored, tuple) else stored
        Optimizer.__init__(self, stored["params"], stored["maximize"], **stored["keywords"])
        self.load_state_dict(stored["state"])


@cache
def from_rule(rule: Rule) -> type[Any]:
    """An optimizer class whose keywords are the rule's, `maximize`, `state_dtype`, `look_ahead` and `look_ahead_decay`.

    Examples:
        >>> from nesterov.rules import rule
        >>> @rule()
        ... def sign_descent(xp, weight, grad, state, t, *, lr=0.1):
        ...     return lr * xp.sign(grad)
        >>> weight = np.zeros(2)
        >>> from_rule(sign_descent)(weight, lr=0.5).step([3, -4])
        >>> weight
        array([-0.5,  0.5])
    """
    require_rule(rule)
    added = {"maximize": False, "state_dtype": None, **look_ahead.offered_for(rule)}
    signature = signature_of(rule, ["self", "params"], added)
    return made_class(from_rule, rule, Optimizer, signature, Optimizer.__init__)  # type: ignore[no-any-return]
