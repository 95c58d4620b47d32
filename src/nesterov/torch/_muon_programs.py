"""The two fused passes of a Muon step, which lie on either side of the orthogonalisation."""

from dataclasses import dataclass, replace
from typing import Any

from nesterov.kernels.buffers import Buffer, Buffers
from nesterov.kernels.graph import Program, Scope
from nesterov.kernels.step import Step
from nesterov.rules import Array, Momentum, State

from ._recipe import Group, GroupReader, Recipe

DIRECTION = "direction"


@dataclass(frozen=True)
class _Direction:
    """Advance the momentum, and write the direction where the weight's step would have been."""

    step: Program

    def __call__(self, xp: Any, stored: State) -> dict[str, Array]:
        inputs = {name: value for name, value in stored.items() if name not in ("correction", "ema")}
        origin = xp.astype(0, xp.float64 if stored["weight"].dtype == xp.float64 else xp.float32)
        new = self.step(xp, {**inputs, "weight": origin})
        del new["step"]  # the second pass counts it
        new[DIRECTION] = xp.astype(-new.pop("weight"), stored[DIRECTION].dtype)
        return new


@dataclass(frozen=True)
class _WithDirection(Buffers):
    direction_dtype: str = "float32"

    def beside(self, weight_dtype: str, quantizable: bool) -> dict[str, Buffer]:
        return {**super().beside(weight_dtype, quantizable), DIRECTION: Buffer(self.direction_dtype, Scope.ELEMENT)}


class _Pass:
    """Reads groups as the optimizer does, but for their recipe."""

    def __init__(self, optimizer: GroupReader) -> None:
        self._whole_recipe, self._options, self._numbers = optimizer._recipe, optimizer._options, optimizer._numbers


class DirectionPass(_Pass):
    """From the gradient to `state["direction"]`, which the caller lends."""

    def __init__(self, optimizer: GroupReader, direction_dtype: str) -> None:
        super().__init__(optimizer)
        self._direction_dtype = direction_dtype

    def _recipe(self, group: Group) -> Recipe:
        whole = self._whole_recipe(group)
        buffers = _WithDirection(**vars(whole.buffers), direction_dtype=self._direction_dtype)
        return replace(whole, program=_Direction(whole.program), buffers=buffers)


class DescentPass(_Pass):
    """Plain descent with decoupled decay, whose gradient is the orthogonalised direction."""

    def _recipe(self, group: Group) -> Recipe:
        whole = self._whole_recipe(group)
        descent = Step(Momentum(has_momentum=False), decoupled=True, stochastic=whole.buffers.stochastic)
        return replace(whole, program=descent, schedule=None)
