"""Unscaling, clipping and skipping, reduced to one factor for every gradient. No step waits for it."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nesterov.kernels.gpu import is_capturing
from nesterov.kernels.step import HUGE_SCALE

from ._engine.sharding import Processes

_WORRYING_SKIPS = 25  # GradScaler needs fewer to find its scale
_STEPS_BETWEEN_LOOKS = 8


class Gate:
    """Its numbers are Python's, or tensors on a GPU if the gradients are there."""

    norm: Any = None
    skipped: Any = 0
    _in_a_row: Any = 0
    _reported = 0
    _calls = 0
    _look: tuple[Tensor, Any] | None = None  # a copy of `_in_a_row` on its way to the host, and its event

    def open(
        self,
        limit: Any,
        squares: list[list[Any]],
        holders: Processes | None,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> tuple[Any, Callable[[], object]]:
        """What to multiply the gradients by, or NaN to skip the step, and a function that records it."""
        given = [limit, grad_scale, found_inf, *(part for parts in squares for part in parts)]
        tensors = [x for x in given if isinstance(x, Tensor) and (x.is_cuda or x.requires_grad)]
        xp: Any = torch if tensors else np
        number: Any = partial(_on, tensors[0].device) if tensors else lambda x: np.float64(float(x))

        with np.errstate(all="ignore"):
            factor, norm = number(1.0) if grad_scale is None else 1 / number(grad_scale), self.norm
            if found_inf is not None:
                factor = xp.where(number(found_inf) != 0, math.nan, factor)[()]
            if limit is not None:
                totals = [sum(map(number, parts)) for parts in zip_longest(*squares, fillvalue=0)] or [number(0)]
                norm = factor * _norm(xp, _over_processes(totals, holders, number) if holders else totals)
                # As torch.nn.utils.clip_grad_norm_, except that an infinite norm is a skip.
                factor = xp.where(xp.isfinite(norm), factor * (number(limit) / (norm + 1e-6)).clip(max=1), math.nan)[()]
        if tensors:
            return factor, partial(self._record_on_device, norm, factor.isnan())
        skips = math.isnan(factor)
        in_a_row = (int(self._in_a_row) + 1) * skips
        self._report(in_a_row)
        return factor, partial(vars(self).update, norm=norm, skipped=self.skipped + skips, _in_a_row=in_a_row)

    def _record_on_device(self, norm: Any, skips: Tensor) -> None:
        """In place, so that a CUDA graph goes on counting."""
        self.norm = norm.detach() if isinstance(norm, Tensor) else norm
        self.skipped = _on(skips.device, self.skipped).add_(skips)
        self._in_a_row = _on(skips.device, self._in_a_row).add_(1).mul_(skips)
        self._calls += 1
        if not skips.is_cuda:
            self._report(int(self._in_a_row))
        elif self._calls % _STEPS_BETWEEN_LOOKS == 0 and not is_capturing(skips.device):
            if self._look is not None and self._look[1].query():
                (arrived, _), self._look = self._look, None
                self._report(int(arrived))
            if self._look is None:
                copy = self._in_a_row.to("cpu", non_blocking=True)
                self._look = copy, torch.cuda.current_stream(skips.device).record_event()

    def _report(self, in_a_row: int) -> None:
        if in_a_row < self._reported:
            self._reported = 0
        if in_a_row >= max(_WORRYING_SKIPS, 10 * self._reported):
            self._reported = in_a_row
            message = f"the last {in_a_row} steps were all skipped, as their gradients were not finite"
            warnings.warn(f"{message}, so the model is not learning", RuntimeWarning, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return {"norm": self.norm, "skipped": int(self.skipped)}


def _on(device: torch.device, x: Any) -> Tensor:
    if isinstance(x, Tensor) and (x.requires_grad or not x.is_cpu) and not x.is_inference():
        return x.reshape(()).to(device, torch.float64) if x.dim() else x.to(device, torch.float64)
    if isinstance(x, Tensor) and not x.is_cpu:
        return x.reshape(()).to(device, torch.float64, copy=True)
    return torch.full((), float(x), dtype=torch.float64, device=device)


def _over_processes(totals: list[Any], holders: Processes, number: Callable[[Any], Any]) -> list[Any]:
    """One all-reduce, of the same length on every process."""
    device = totals[0].device if isinstance(totals[0], Tensor) else torch.device("cpu")
    both = torch.stack([_on(device, total) for total in [*totals, 0][:2]])
    holders.reduce(both)
    return [*map(number, both)]


def _norm(xp: Any, totals: list[Any]) -> Any:
    if len(totals) == 1:
        return xp.sqrt(totals[0])
    usual, huge = totals
    all_scaled = huge + usual * HUGE_SCALE * HUGE_SCALE + 1e-300  # a root has no derivative at 0
    return xp.where(huge > 0, xp.sqrt(all_scaled) / HUGE_SCALE, xp.sqrt(usual))
