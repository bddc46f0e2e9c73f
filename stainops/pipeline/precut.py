"""Keep pre-cut patches from being taken for slides, each of which would get a profile of its own."""

import random
from collections.abc import Collection, Sequence

from stainops.archive.listing import ListedSlide
from stainops.errors import SetupError, StainopsError
from stainops.settings import Settings
from stainops.storage import concurrently
from stainops.store.index import Index
from stainops.store.tables import SlideRow

MAX_SIDE = 512
MANY = 200

_MAX_BYTES = 9 * MAX_SIDE**2  # 16-bit RGBA, uncompressed, and a header
_SAMPLE = 48


def require_right_kind(new: Sequence[ListedSlide], index: Index, settings: Settings) -> None:
    """`new` are the slides that the dataset does not have yet. Only a few of them are opened."""
    root, done = index.dataset.root, [row for row in index.rows.values() if row.has_output]
    if any(bool(row.patch_facts) != bool(settings.patches) for row in done):
        kind, cure = ("whole slides", "leave out") if settings.patches else ("patches", "give")
        raise SetupError(f"{root} is a dataset of {kind}; {cure} --patches, or use a new DEST")
    if settings.patches or settings.small_slides or index.dataset.manifest.small_slides or _has_small(done):
        return
    suspects = [slide for slide in new if slide.size <= _MAX_BYTES]
    if len(suspects) < MANY:
        return
    small = concurrently(_is_small, random.Random(0).sample(suspects, _SAMPLE))
    if (count := len(suspects) * sum(small) // _SAMPLE) >= MANY:
        raise SetupError(
            f"SOURCE holds {'' if all(small) else 'about '}{count:,} images of {MAX_SIDE} px or less, which "
            "look like patches. A patch is too small to show its slide's stains, so give --patches TABLE, "
            "with the columns patch and slide (for Camelyon17-WILDS, its metadata.csv). If each image really "
            "is a slide of its own, give --small-slides. Nothing was written"
        )


def _has_small(done: Collection[SlideRow]) -> bool:
    """Whether the dataset has taken such images for slides all along. Format 1 had no way to say so."""
    small = [row for row in done if max(row.width or 0, row.height or 0) <= MAX_SIDE]
    of_format_1 = [row for row in small if row.key in (row.slide_id, *row.former_ids)]
    return len(small) >= MANY or 2 * len(of_format_1) > len(done)


def _is_small(listed: ListedSlide) -> bool:
    try:
        slide = listed.open()
    except StainopsError:  # it will fail by name
        return False
    return max(slide.width, slide.height) <= MAX_SIDE
