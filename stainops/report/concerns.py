"""The slides that failed, were rejected or carry flags, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stainops.store.tables import SlideRow

FLAG_MEANINGS = {
    "artefacts": "Folds, blood or dirt cover much of the tissue. They were kept out of the fit.",
    "blurred": "The scan is out of focus.",
    "faded": "The staining is very weak.",
    "fallback": "The chosen method found no plausible stain colours, so a safer one was used.",
    "gain bounded": "A stain was too weak or too strong to be brought all the way to the reference.",
    "low resolution": "The pixels are too large to show nuclei, so the stains' colours are uncertain.",
    "one stain": "Only one of the two stains can be seen.",
    "overruled": "The slide would have been rejected, and was accepted on request.",
    "pen": "There is much pen. It was kept out of the fit, and is still in the output.",
    "poor fit": "Two stains do not explain the slide's colours well.",
    "unusual colour": "The colour is unusual for H&E.",
}


@dataclass(frozen=True)
class Concern:
    """All the slides of one kind: failed, rejected or flagged."""

    kind: str
    rows: list[SlideRow]

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Each reason or flag with its number of slides, commonest first."""
        if self.kind == "flagged":
            return Counter(flag for row in self.rows for flag in row.flags).most_common()
        return Counter(row.reason or "" for row in self.rows).most_common()


def concerns(rows: Sequence[SlideRow]) -> list[Concern]:
    return [
        Concern("failed", [row for row in rows if row.status == "failed"]),
        Concern("rejected", [row for row in rows if row.status == "rejected"]),
        Concern("flagged", [row for row in rows if row.status == "done" and row.flags]),
    ]
