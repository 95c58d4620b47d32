"""What a set of stored results was made from, and which commands may add to it."""

from dataclasses import dataclass
from typing import Any

from nesterov.lab.errors import LabError

# The layout that docs/compare.md describes. A release that raises this must go on reading the older ones.
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """`settings` must match for results to mix. Contestants and seeds are independent, so they may grow."""

    settings: dict[str, Any]
    contestants: dict[str, str]
    seeds: int
    format: int = FORMAT

    def check_continues(self, stored: dict[str, Any], place: str, remedy: str) -> None:
        if stored["format"] > FORMAT:
            raise LabError(f"{place} was written by a later release of nesterov (format {stored['format']})")
        now = self.settings | self.contestants
        changes = [
            f"{name} was {before}, now {now.get(name, 'left out')}"
            for name, before in (stored["settings"] | stored["contestants"]).items()
            if now.get(name) != before
        ]
        if self.seeds < stored["seeds"]:
            changes.append(f"seeds was {stored['seeds']}, now {self.seeds}")
        if changes:
            raise LabError(f"{place} holds the results of another experiment ({'; '.join(changes)}). {remedy}")
