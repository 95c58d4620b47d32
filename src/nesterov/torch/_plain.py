"""Steps one parameter with ordinary tensor operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels import plain
from nesterov.kernels.graph import Scope
from nesterov.kernels.step import sum_of_squares
from nesterov.rules import Hyper

from ._momenta import momenta
from ._row import Row
from ._sharding import placed_like
from ._views import in_order, local, real


class PlainRow:
    """Reads and checks what one step needs, so that `run` has nothing left to refuse."""

    def __init__(self, row: Row, numbers: Sequence[Any], ordinal: int) -> None:
        assert row.grad is not None
        self.param = row.param
        self._program, self._differentiable = row.recipe.program, row.recipe.differentiable
        with torch.set_grad_enabled(self._differentiable):
            self._numbers: dict[str, Any] = {
                name: plain.TorchOps.scalar(x.reshape(())) if isinstance(x, Tensor) else x
                for name, x in zip(Hyper._fields, numbers, strict=True)
            }
            self._numbers.update(step=float(row.started), ordinal=ordinal)
            if row.recipe.schedule is not None:
                mu, mu_next = momenta(row.recipe.schedule, [row.state["step"]])
                self._numbers.update(mu=mu[0], mu_next=mu_next[0])
            self._tensors = row.operands()
            # torch's SGD starts afresh for each appearance of a parameter in its first step.
            self._restarts = row.is_uncounted_first_step() and "momentum_buffer" in row.buffers
            self._touched: tuple[Tensor, ...] | None = None
            grad = placed_like(row.grad, row.param)
            arrays = [name for name in self._tensors if row.scope(name) != Scope.SCALAR]
            if grad.is_sparse and arrays == ["weight"] and not self._numbers["weight_decay"]:
                grad = grad.coalesce()  # the other rows would not move, so they are not read
                self._touched, self._tensors["grad"] = tuple(grad.indices()), real(grad.values())
            else:
                self._tensors["grad"] = in_order(grad.to_dense() if grad.is_sparse else grad, row.order())

    def sum_of_squares(self, share: float) -> Tensor:
        with torch.set_grad_enabled(self._differentiable):
            squares: Tensor = sum_of_squares(plain.TorchOps, {**self._tensors, "share": share})["sum"]
            return squares.sum()

    def run(self, grad_factor: Tensor | None) -> None:
        numbers = self._numbers if grad_factor is None else {**self._numbers, "grad_factor": grad_factor}
        with torch.set_grad_enabled(self._differentiable):
            if self._restarts:
                self._tensors["momentum_buffer"].zero_()
            if self._touched is None:
                plain.run(self._program, self._tensors, numbers)
            else:
                weight = real(local(self.param))
                touched = weight[self._touched]
                plain.run(self._program, {**self._tensors, "weight": touched}, numbers)
                weight[self._touched] = touched
