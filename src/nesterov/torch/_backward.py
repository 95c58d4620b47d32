"""Steps each parameter as soon as its gradient is ready, so that the gradients never exist all at once."""

from functools import partial
from typing import Self

from torch import Tensor

from ._gate import max_grad_norm
from ._optimizer import FusedOptimizer
from ._plan import Plan, staged
from ._sharding import has_other_processes
from ._views import is_sharded


class BackwardSteps:
    """The hooks that `step_in_backward` installed. `remove()`, or leaving a `with` block, takes them off."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer, self._group_count = optimizer, len(optimizer.param_groups)
        members = [(number, p) for number, group in enumerate(optimizer.param_groups) for p in group["params"]]
        self._plans: list[Plan | None] = [None] * len(members)
        self._handles = [
            param.register_post_accumulate_grad_hook(partial(self._step, number, position))
            for position, (number, param) in enumerate(members)
            if param.requires_grad
        ]
        optimizer._steps_in_backward = True

    def _step(self, number: int, position: int, param: Tensor) -> None:
        optimizer = self._optimizer
        group = optimizer.param_groups[number]
        if len(optimizer.param_groups) != self._group_count:
            raise RuntimeError("a group was added after step_in_backward; remove its hooks and call it again")
        if optimizer._showing_average:
            raise RuntimeError("backward() inside averaged_weights() would step the average, then discard it")
        if group.get("max_grad_norm") is not None:
            raise RuntimeError(_NO_CLIPPING)
        groups = [{**group, "params": [param]}]
        plan = staged(self._plans[position], optimizer, groups, optimizer.state, first_ordinal=position)
        plan.run()
        self._plans[position], param.grad = plan, None
        optimizer._opt_called = True  # type: ignore[attr-defined]  # or schedulers warn that no step was taken

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
            self._optimizer._steps_in_backward = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_NO_CLIPPING = "step_in_backward cannot honour max_grad_norm: the norm is known only after backward has ended"


def step_in_backward(optimizer: FusedOptimizer) -> BackwardSteps:
    """Make `backward()` update each parameter and free its gradient. Every `backward()` is then a step.

    Calls of `optimizer.step()` and `zero_grad()` become unnecessary but stay harmless, and schedulers work as
    before. Gradient accumulation and `GradScaler` need the gradients to wait, so they cannot be used.

    Examples:
        >>> import torch
        >>> from nesterov.torch import SGD
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> with step_in_backward(SGD([weight], lr=0.5)):
        ...     weight.sum().backward()
        >>> weight.item(), weight.grad
        (-0.5, None)
    """
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(f"step_in_backward needs an optimizer of nesterov.torch, not {type(optimizer).__module__}")
    kind = type(optimizer)
    if any(getattr(kind, name) is not getattr(FusedOptimizer, name) for name in ("step", "_evaluate", "_update")):
        raise ValueError(f"{kind.__name__} needs a whole step, so it cannot step in backward")
    if optimizer._steps_in_backward:
        raise ValueError("this optimizer already steps in backward")
    if max_grad_norm(optimizer.param_groups) is not None:
        raise ValueError(_NO_CLIPPING)
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("step_in_backward cannot honour differentiable=True")
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if has_other_processes() and not all(map(is_sharded, params)):
        raise ValueError("step_in_backward would step before DDP averages the gradients; use fully_shard instead")
    return BackwardSteps(optimizer)
