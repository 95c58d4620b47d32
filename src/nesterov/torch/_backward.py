"""Steps each parameter as soon as its gradient is ready, so that the gradients never exist all at once."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from typing import Self

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nesterov import _torch_compat

from ._engine.recipe import all_params
from ._engine.sharding import has_other_processes
from ._engine.views import is_sharded
from ._optimizer import FusedOptimizer

_BUCKET_BYTES = 2**21
"""Smaller gradients wait for each other, since a call of the kernel costs as much as stepping a few of them."""

_hooked = WeakIdKeyDictionary()  # a weak reference to the `BackwardSteps` of each parameter


class _Backward:
    """One backward pass. Only its callback holds it, so one that fails leaves nothing behind."""

    def __init__(self) -> None:
        self.waiting: list[Tensor] = []
        self.waiting_bytes, self.bucket_bytes = 0, _BUCKET_BYTES
        self.stepped: set[int] = set()


class BackwardSteps:
    """The hooks that `step_in_backward` installed. `remove()`, or leaving a `with` block, takes them off."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer, self._is_paused, self._lock = optimizer, False, threading.RLock()
        self._listed = all_params(optimizer.param_groups)
        self._listed_ids = self._hooked_ids = set(map(id, self._listed))
        self._running: Callable[[], _Backward | None] = _none
        self._has_held_back = False
        trained = [param for param in self._listed if param.requires_grad]
        for earlier in {_hooked[param]() for param in trained if param in _hooked} | {optimizer._backward_steps}:
            if earlier is not None:  # as when a notebook's cell is run again
                earlier.remove()
        self._handles = [param.register_post_accumulate_grad_hook(self._arrived) for param in trained]
        for param in trained:
            _hooked[param] = weakref.ref(self)
        optimizer._backward_steps = self

    def _arrived(self, param: Tensor) -> None:
        if self._is_paused:
            self._has_held_back = True
            return
        with self._lock:  # each device has a thread of its own
            backward = self._running() or self._begin()
            if id(param) in backward.stepped:
                raise RuntimeError(
                    "a parameter got a second gradient after it was stepped in this backward pass, as a shared layer "
                    "does under reentrant checkpointing; use use_reentrant=False"
                )
            backward.waiting.append(param)
            backward.waiting_bytes += param.nbytes
            if backward.waiting_bytes >= backward.bucket_bytes:
                self._step(backward)

    def _begin(self) -> _Backward:
        self._check()
        if not _torch_compat.after_backward(partial(self._end, backward := _Backward())):
            backward.bucket_bytes = 0  # nothing will be called at the end
        self._running = weakref.ref(backward)
        return backward

    def _check(self) -> None:
        optimizer = self._optimizer
        if optimizer._showing_average:
            raise RuntimeError("backward() inside averaged_weights() would step the average, then discard it")
        if any(group.get("max_grad_norm") is not None for group in optimizer.param_groups):
            raise RuntimeError(_NO_CLIPPING)
        listed = all_params(optimizer.param_groups)
        if len(listed) != len(self._listed) or not all(map(is_, listed, self._listed)):
            if not self._hooked_ids.issuperset(map(id, listed)):
                raise RuntimeError("a parameter was added after step_in_backward; call it again")
            self._listed, self._listed_ids = listed, set(map(id, listed))

    def _end(self, backward: _Backward) -> None:
        with self._lock:
            self._running = _none
            if self._has_held_back:  # a parameter may have had a gradient only while the steps were paused
                backward.waiting, self._has_held_back = [*self._listed], False
            self._step(backward)

    def _step(self, backward: _Backward) -> None:
        waiting, backward.waiting, backward.waiting_bytes = backward.waiting, [], 0
        backward.stepped.update(map(id, waiting))
        if ready := [param for param in waiting if param.grad is not None and id(param) in self._listed_ids]:
            self._optimizer._update(only=ready)
            _torch_compat.mark_as_stepped(self._optimizer)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within this context gradients accumulate. The next `backward()` outside it steps with their sum."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._optimizer._backward_steps is self:
            self._optimizer._backward_steps = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _none() -> None:
    return None


_NO_CLIPPING = "step_in_backward cannot honour max_grad_norm: the norm is known only after backward has ended"


def step_in_backward(optimizer: FusedOptimizer) -> BackwardSteps:
    """Make `backward()` update each parameter and free its gradient. Every `backward()` is then a step.

    Calls of `optimizer.step()` and `zero_grad()` become unnecessary but stay harmless, and schedulers work as
    before. To accumulate gradients, run all but the last `backward()` within `paused()` of the result. Hooks from
    an earlier call on any of the same parameters are removed.

    Examples:
        >>> import torch
        >>> from nesterov.torch import SGD
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> with step_in_backward(SGD([weight], lr=0.5)) as hooks:
        ...     with hooks.paused():
        ...         weight.sum().backward()
        ...     weight.sum().backward()
        >>> weight.item(), weight.grad
        (-1.0, None)
    """
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(f"step_in_backward needs an optimizer of nesterov.torch, not {type(optimizer).__module__}")
    kind = type(optimizer)
    if any(getattr(kind, name) is not getattr(FusedOptimizer, name) for name in ("step", "_evaluate", "_update")):
        raise ValueError(f"{kind.__name__} needs a whole step, so it cannot step in backward")
    if any(group.get("max_grad_norm") is not None for group in optimizer.param_groups):
        raise ValueError(_NO_CLIPPING)
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("step_in_backward cannot honour differentiable=True")
    if has_other_processes() and not all(map(is_sharded, all_params(optimizer.param_groups))):
        raise ValueError("step_in_backward would step before DDP averages the gradients; use fully_shard instead")
    return BackwardSteps(optimizer)
