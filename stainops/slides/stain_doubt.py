"""Whether each slide of a cohort may be stained with something other than H&E."""

from collections.abc import Mapping, Sequence

from stainops.slides.stain_names import is_he, is_stated, named_stains


def stain_doubts(
    slide_ids: Sequence[str],
    centres: Sequence[str],
    evidence: Sequence[Mapping[str, float] | None],
    stains: Sequence[str | None],
) -> list[str | None]:
    """Why each slide's stain is in doubt, or None. `stains` are the cohort table's, and decide."""
    return [
        (None if is_he(stain) else f"the cohort table says {stain}")
        if is_stated(stain)
        else named and f"its name says {named}"
        for stain, named in zip(stains, named_stains(slide_ids), strict=True)
    ]
