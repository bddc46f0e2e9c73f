"""How a person overrules a rejection: by --accept, by a `keep` in review, or by the table's stain."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from stainops.slides.stain_names import is_he
from stainops.store.records import Result
from stainops.store.tables import SlideRow

OVERRULED = "overruled"


def fits(slide_id: str, pattern: str) -> bool:
    """Whether a glob, or the same text taken literally, fits a slide's ID or its file name."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in (slide_id, slide_id.split("/")[-1]))


def is_accepted(slide_id: str, patterns: Iterable[str]) -> bool:
    return any(fits(slide_id, pattern) for pattern in patterns)


def is_overruled(slide: Result, *, accept: bool) -> bool:
    """Whether a rejected slide is to be tried again, although it has not changed."""
    if slide.status != "rejected" or OVERRULED in slide.flags:
        return False
    return accept or (is_he(slide.stain) and (slide.reason or "").startswith("not H&E"))


def unmet(patterns: Iterable[str], rows: Sequence[SlideRow]) -> Iterator[str]:
    """Why --accept did not bring a slide into training, wherever it did not."""
    for pattern in patterns:
        if not (fitting := [row for row in rows if fits(row.slide_id, pattern)]):
            yield f"--accept {pattern!r} fits no slide; give a slide's path under SOURCE, its name or a glob"
        for row in fitting:
            if not row.has_output:
                yield f"--accept cannot overrule {row.slide_id}: {row.reason}"
            elif row.held and not row.decision:
                yield f"{row.slide_id} is held ({row.held}), not rejected; keep it with `stainops review`"
