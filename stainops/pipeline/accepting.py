"""How a person overrules a rejection: by --accept, by a `keep` in review, or by the table's stain."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from stainops.archive.slide_ids import fitting
from stainops.slides.stain_names import is_he
from stainops.store.records import Result
from stainops.store.tables import SlideRow

OVERRULED = "overruled"


def accepted(slide_ids: Collection[str], patterns: Iterable[str]) -> set[str]:
    return {slide_id for pattern in patterns for slide_id in fitting(slide_ids, pattern, or_name=True)}


def is_overruled(slide: Result, *, accept: bool) -> bool:
    """Whether a rejected slide is to be tried again, although it has not changed."""
    if slide.status != "rejected" or OVERRULED in slide.flags:
        return False
    return accept or (is_he(slide.stain) and (slide.reason or "").startswith("not H&E"))


def unmet(patterns: Iterable[str], rows: Sequence[SlideRow]) -> Iterator[str]:
    """Why --accept did not bring a slide into training, wherever it did not."""
    for pattern in patterns:
        if not (meant := accepted([row.slide_id for row in rows], [pattern])):
            yield f"--accept {pattern!r} fits no slide; give a slide's path under SOURCE, its name or a glob"
        for row in (row for row in rows if row.slide_id in meant):
            if not row.has_output:
                yield f"--accept cannot overrule {row.slide_id}: {row.reason}"
            elif row.held and not row.decision:
                yield f"{row.slide_id} is held ({row.held}), not rejected; keep it with `stainops review`"
