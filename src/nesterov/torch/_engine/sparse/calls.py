"""What the calls for a parameter whose gradient is sparse have in common."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nesterov.kernels.nodes import Operand, Scope
from nesterov.kernels.plain import PlainBatch
from nesterov.kernels.step import TOUCHED
from nesterov.kernels.storage import working_dtype

from ..calls import Call
from ..member import Form
from ..recipe import Sparse
from ..state import State


def sweeps(form: Form) -> bool:
    """Whether rows without a gradient change too."""
    recipe = form.recipe
    has_momentum = recipe.sparse is Sparse.AT_REST and recipe.buffers.moments and not compact_moment(form)
    return bool(recipe.sparse is Sparse.AS_ZEROS or has_momentum or recipe.buffers.averaged or recipe.differentiable)


def compact_moment(form: Form) -> str | None:
    return form.sparse.compact if form.sparse else None


def operands_beside(form: Form) -> tuple[Operand, ...]:
    """What a step on a sparse gradient has beyond the weight and its dense state."""
    weight, name = form.operands[0].dtype, compact_moment(form)
    compact = [form.recipe.buffers.beside(weight, False)[name]] if name else []
    is_masked = form.recipe.sparse is Sparse.LAZY and (form.coded or sweeps(form))
    return *compact, *[TOUCHED] * bool(is_masked), Operand("grad", working_dtype(weight), Scope.ELEMENT)


class SparseCall(Call):
    @cached_property
    def _dtype(self) -> torch.dtype:
        return torch.float64 if self.form.operands[0].dtype == "float64" else torch.float32

    def _gradient(self, state: State, all_grads: list[Any]) -> Any:
        grad, sparse = all_grads[self.positions[0]], self.form.sparse
        return grad if sparse and sparse.fits(grad, state.get(self.watch.params[0], {})) else None

    @abstractmethod
    def _summed(self, staged: Any) -> Tensor:
        """The gradient's values, with those of a repeated row summed."""

    def measure(self, staged: Any) -> list[Any]:
        if self.graph.measure is None:
            return []
        with torch.set_grad_enabled(self.recipe.differentiable):
            values = self._summed(staged).reshape(-1)
            return PlainBatch([len(values)], [(0,)], self.device).run(self.graph.measure, {"grad": [values]})
