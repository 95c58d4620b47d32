"""The length of a run, and where in it the model is validated."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_EPOCHS = 5
_POINTS_ON_A_CURVE = 5


@dataclass(frozen=True)
class Budget:
    count: int
    unit: Literal["epochs", "steps"] = "epochs"

    def stops(self, steps_per_epoch: int, curve: bool = True) -> list[int]:
        """The steps after which to validate: each epoch's last, or else a few for a `curve` and the last."""
        if self.unit == "epochs":
            return [epoch * steps_per_epoch for epoch in range(1, self.count + 1)]
        points = min(_POINTS_ON_A_CURVE if curve else 1, self.count)
        return [self.count * point // points for point in range(1, points + 1)]

    def __str__(self) -> str:
        return f"{self.count:,} {self.unit if self.count > 1 else self.unit.removesuffix('s')}"
