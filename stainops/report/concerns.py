"""Where each slide stands, and the lists of those that call for a look."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stainops.store.tables import SlideRow

Standing = Literal["usable", "held", "rejected", "failed"]


@dataclass(frozen=True)
class Concern:
    """All the slides of one kind: failed, rejected, held, or usable but flagged."""

    kind: str
    rows: list[SlideRow]

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Each reason or flag with its number of slides, commonest first."""
        if self.kind == "flagged":
            return Counter(flag for row in self.rows for flag in row.flags).most_common()
        return Counter(why(row) or "" for row in self.rows).most_common()


def standing(row: SlideRow) -> Standing:
    if row.status != "done":
        return row.status
    return "usable" if row.usable else "held"


def why(row: SlideRow) -> str | None:
    """What keeps a slide from being usable."""
    return row.held if row.status == "done" else row.reason


def concerns(rows: Sequence[SlideRow]) -> list[Concern]:
    return [
        *(Concern(kind, [r for r in rows if standing(r) == kind]) for kind in ("failed", "rejected", "held")),
        Concern("flagged", [row for row in rows if standing(row) == "usable" and row.flags]),
    ]
