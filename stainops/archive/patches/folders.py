"""Patches that come in folders, with no table.

`group_patches` makes their table from their paths, as `--group-patches` says. If the user has given neither
that nor a table, `refuse_unlisted_patches` keeps the patches from being processed as slides.
"""

import random
from collections.abc import Sequence

from stainops.archive.sources import SlideSource
from stainops.errors import (
    SetupError,
    StainopsError,
)
from stainops.storage import concurrently

MAX_PATCH_SIDE = 512
"""The greatest width and height, in pixels, of an image that is suspected to be a patch."""
MIN_SUSPECTED_PATCHES = 200
"""The number of such images from which an archive is taken to hold patches."""
_MAX_SMALL_BYTES = 9 * MAX_PATCH_SIDE**2  # This allows for uncompressed 16-bit RGBA and a header.
_SAMPLE_SIZE = 48


def refuse_unlisted_patches(slides: Sequence[SlideSource]) -> None:
    """Raise if many of these slides look like patches, since each would get a profile of its own."""
    suspects = [slide for slide in slides if slide.size <= _MAX_SMALL_BYTES]
    if len(suspects) < MIN_SUSPECTED_PATCHES:
        return
    small = concurrently(_is_small, random.Random(0).sample(suspects, _SAMPLE_SIZE))
    if (count := len(suspects) * sum(small) // _SAMPLE_SIZE) >= MIN_SUSPECTED_PATCHES:
        raise SetupError(
            f"SOURCE holds {'' if all(small) else 'about '}{count:,} images of {MAX_PATCH_SIDE} px or less, "
            "which look like patches. A patch is too small to show its slide's stains, so give --patches "
            "TABLE, with the columns patch and slide (for Camelyon17-WILDS, its metadata.csv). If each image "
            "really is a slide of its own, give --small-slides. Nothing was written"
        )


def _is_small(source: SlideSource) -> bool:
    try:
        slide = source.open()
    except StainopsError:  # The run will report this slide as failed.
        return False
    return max(slide.width, slide.height) <= MAX_PATCH_SIDE
