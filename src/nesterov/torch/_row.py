"""One parameter with everything that its update reads and writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from nesterov.kernels.buffers import MIN_QUANTIZED, Buffer
from nesterov.kernels.graph import BLOCK, Scope

from ._recipe import Group, GroupReader, Recipe, dtype_name
from ._sharding import whole_elements
from ._views import in_order, local, memory_order, real

_WEIGHT_DTYPES = ("float64", "float32", "bfloat16", "float16")


@dataclass(eq=False)
class Row:
    param: Tensor
    grad: Tensor | None
    state: dict[str, Any]
    recipe: Recipe
    group: int = 0
    position: int = 0  # among the parameters of all groups
    started: bool = True  # stands in for `step` where torch keeps none
    buffers: dict[str, Buffer] = field(init=False)

    def __post_init__(self) -> None:
        weight_dtype = dtype_name(self.param.dtype.to_real())
        self.buffers = {}
        if weight_dtype in _WEIGHT_DTYPES and not is_lazy(self.param):
            quantizable = self.param.numel() >= MIN_QUANTIZED and whole_elements(self.param) >= BLOCK
            self.buffers = self.recipe.buffers.beside(weight_dtype, quantizable)
        elif self.grad is not None:
            raise TypeError(f"cannot optimize a parameter of dtype {self.param.dtype}")

    def tensors(self) -> dict[str, Tensor]:
        """The weight and as much of its state as exists."""
        held = {name: self.state.get(name) for name in self.buffers}
        return {"weight": self.param, **{name: t for name, t in held.items() if isinstance(t, Tensor)}}

    def is_uncounted_first_step(self) -> bool:
        return not self.started and "step" not in self.buffers

    def scope(self, name: str) -> Scope:
        return self.buffers[name].scope if name in self.buffers else Scope.ELEMENT

    def order(self) -> tuple[int, ...]:
        """The order of dimensions in which elements are numbered, for 8-bit blocks and for random bits."""
        return tuple(self.state.get("block_order", ())) or memory_order(real(local(self.param)))

    def operands(self) -> dict[str, Tensor]:
        """Views of `tensors` in the shapes that the plain path computes with."""
        order = self.order()
        return {
            name: in_order(t, order) if self.scope(name) == Scope.ELEMENT else local(t)
            for name, t in self.tensors().items()
        }


def rows_of(
    reader: GroupReader,
    groups: Sequence[Group],
    state: Mapping[Tensor, Any],
    grads: Sequence[Tensor | None] | None = None,
) -> list[Row]:
    """A row for every parameter. This creates no state."""
    rows: list[Row] = []
    recipes: dict[Recipe, Recipe] = {}
    for number, group in enumerate(groups):
        recipe = reader._recipe(group)
        recipe = recipes.setdefault(recipe, recipe)
        for param in group["params"]:
            grad = param.grad if grads is None else grads[len(rows)]
            rows.append(Row(param, grad, state.get(param, {}), recipe, number, len(rows)))
    return rows
