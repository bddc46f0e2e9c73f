"""Which slides must share a split."""

from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from stainops.archive.labelling import gist
from stainops.store.tables import SlideRow

SplitGroup = Sequence[SlideRow]
"""The slides of one patient, with all their copies and rescans, and the patients of those in turn."""


def grouped(rows: Sequence[SlideRow]) -> list[SplitGroup]:
    """A slide that a person excluded does not tie its patient in: it may be the one that was mislabelled."""
    slides = {row.slide_id: row.replace(patient=None) if row.decision == "exclude" else row for row in rows}
    ties = DisjointSet()
    for slide_id, row in slides.items():
        ties.add(slide_id)
        for tie in filter(None, [row.duplicate_of, row.same_glass_as, row.patient and (gist(row.patient),)]):
            ties.add(tie)
            ties.merge(slide_id, tie)
    groups: dict[object, list[SlideRow]] = {}
    for slide_id in sorted(slides):
        groups.setdefault(ties[slide_id], []).append(slides[slide_id])
    return list(groups.values())


def usable(group: SplitGroup) -> SplitGroup:
    return [row for row in group if row.usable]


def patients_of(group: SplitGroup) -> list[str]:
    """But for those named after their slide: another slide may take that name, and is someone else."""
    return [row.patient for row in group if row.patient and row.patient != row.slide_id]


def name_of(group: SplitGroup) -> str:
    """Its first patient or, failing that, its first slide."""
    return min((row.patient for row in group if row.patient), default=group[0].slide_id)
