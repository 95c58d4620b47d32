"""What a set of stored results was made from, and which commands may add to it."""

import math
from dataclasses import dataclass, field
from typing import Any

from nesterov.lab.errors import LabError

# The layout that docs/compare.md describes. A release that raises this must go on reading the older ones.
FORMAT = 2

CODE = "the task's code"
# Some stored manifests have only the sample.
DATA, DATA_SAMPLE = "all of the task's data", "the task's data"

# Sums in another order, as with more threads, differ by less than this.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class FirstBatch:
    """The untrained model's loss and summed |gradient|. They show changes that lie outside the code and data."""

    hardware: str
    loss: float
    gradient: float

    def contradicts(self, other: "FirstBatch") -> bool:
        pairs = (self.loss, other.loss), (self.gradient, other.gradient)
        # Other hardware draws other dropout masks.
        return self.hardware == other.hardware and not all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in pairs)

    def __str__(self) -> str:
        return f"loss {self.loss:.6g} and gradient {self.gradient:.6g}"


@dataclass(frozen=True)
class Manifest:
    """`settings` must match for results to mix. Contestants and seeds are independent, so they may grow.

    `sources` has a digest for each module, since a new contestant may bring new ones.
    """

    settings: dict[str, Any]
    contestants: dict[str, str]
    seeds: int
    sources: dict[str, str] = field(default_factory=dict)
    first_batch: FirstBatch | None = None
    format: int = FORMAT

    def check_continues(self, stored: dict[str, Any], place: str, remedy: str) -> None:
        if stored["format"] > FORMAT:
            raise LabError(f"{place} was written by a later release of nesterov (format {stored['format']})")
        if changes := self._changes(stored) or self._changed_behaviour(stored):
            raise LabError(f"{place} holds the results of another experiment ({'; '.join(changes)}). {remedy}")

    def _changes(self, stored: dict[str, Any]) -> list[str]:
        sources = stored.get("sources", {})
        changes = [
            f"{CODE} was edited in {module}"
            for module, digest in self.sources.items()
            if module in sources and sources[module] != digest
        ]
        now, before = self.settings | self.contestants, stored["settings"] | stored["contestants"]
        # The digest of all the code cannot name a module, and changes when a new contestant brings one.
        if changes or (sources and self.contestants.keys() - stored["contestants"].keys()):
            del before[CODE]
        if DATA in before:
            del before[DATA_SAMPLE]
        changes += [
            f"{name} was {value}, now {now.get(name, 'left out')}"
            for name, value in before.items()
            if now.get(name) != value
        ]
        if self.seeds < stored["seeds"]:
            changes.append(f"seeds was {stored['seeds']}, now {self.seeds}")
        return changes

    def _changed_behaviour(self, stored: dict[str, Any]) -> list[str]:
        before = FirstBatch(**stored["first_batch"]) if stored.get("first_batch") else None
        if before and self.first_batch and before.contradicts(self.first_batch):
            return [f"the untrained model's first batch gave {before}, now {self.first_batch}"]
        return []
