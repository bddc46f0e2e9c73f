"""Which slides stay out of training, and why. It depends on the whole cohort, so no record says it."""

from collections import defaultdict
from collections.abc import Sequence

from stainops.archive.same_glass import same_glass
from stainops.slides.stain_doubt import stain_doubts
from stainops.store.tables import SlideRow

STAIN_CLUES = ("slide_id", "centre", "stain_evidence", "stain")


def with_holds(rows: Sequence[SlideRow]) -> list[SlideRow]:
    """The same rows, with `usable`, `held`, `duplicate_of` and `same_glass_as` worked out afresh."""
    done = sorted((row for row in rows if row.has_output), key=_seniority)
    originals, glasses = _originals(done), _first_of_each_glass(done)
    doubts = stain_doubts(*([getattr(row, name) for row in done] for name in STAIN_CLUES))
    judged = {}
    for row, doubt in zip(done, doubts, strict=True):
        held = _held(row, originals.get(row.slide_id), doubt)
        judged[row.slide_id] = row.replace(
            usable=not held,
            held=held,
            duplicate_of=originals.get(row.slide_id),
            same_glass_as=glasses.get(row.slide_id),
        )
    return [judged.get(row.slide_id, row) for row in rows]


def _held(row: SlideRow, original: str | None, doubt: str | None) -> str | None:
    if row.decision:
        return None if row.decision == "keep" else ": ".join(filter(None, ["excluded in review", row.note]))
    if original:
        return f"duplicate of {original}"
    if row.decided and "overruled" in row.flags:
        return "rejected at first, and the decision on it has been withdrawn"
    if doubt and (row.stain or "overruled" not in row.flags):  # whoever gave --accept has seen the stain
        return f"stain in doubt: {doubt}"
    return None


def _seniority(row: SlideRow) -> tuple[object, ...]:
    """Of copies that came in one run, one that a table describes leads, and then "a.svs" "a copy.svs"."""
    return row.arrival, not row.from_table, len(row.slide_id), row.slide_id


def _originals(by_seniority: Sequence[SlideRow]) -> dict[str, str]:
    originals, firsts = {}, defaultdict[str, list[SlideRow]](list)
    for row in by_seniority:
        alike = firsts[row.source_digest or row.slide_id]
        if original := next(filter(row.has_content_of, alike), None):
            originals[row.slide_id] = original.slide_id
        else:
            alike.append(row)
    return originals


def _first_of_each_glass(by_seniority: Sequence[SlideRow]) -> dict[str, str]:
    ranks = {row.slide_id: rank for rank, row in enumerate(by_seniority)}
    groups = same_glass(
        {row.slide_id: row.glass for row in by_seniority}, {row.slide_id: row.patient for row in by_seniority}
    )
    firsts = (min(group, key=ranks.__getitem__) for group in groups)
    return {slide_id: first for group, first in zip(groups, firsts, strict=True) for slide_id in group}
