"""A slide's small pictures, ready to be put inside the page."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageFilter
from scipy import ndimage

from stainops.errors import StorageError
from stainops.report.groups import Change
from stainops.stains.density import Floats, Mask
from stainops.store.dataset import Dataset
from stainops.store.previews import Preview, read_preview
from stainops.store.shares import Shares, read_shares
from stainops.store.tables import SlideRow

# The last two are what Pillow raises for some damaged files.
UNAVAILABLE = (StorageError, OSError, SyntaxError, ValueError)
MASK_COLOURS = {"tissue": "#00875a", "artefacts": "#ffb000", "ink": "#00b4ff"}
_SIDE = 256
_HATCH = 6  # pixels from one line to the next


class Overview(NamedTuple):
    """A whole slide, and its masks as a transparent layer, so that the reader can look beneath them."""

    slide: str
    masks: str | None


class Thumbnails:
    """Data URLs for the slides asked for. What is missing or damaged is None."""

    def __init__(self, dataset: Dataset, rows: Sequence[SlideRow]) -> None:
        self._dataset = dataset
        ids = list({row.slide_id for row in rows})
        fetched = dataset.root.each(lambda slide_id: preview_of(dataset, slide_id), ids)
        self._previews = dict(zip(ids, fetched, strict=True))

    def patches(self, row: SlideRow) -> Change[str] | None:
        preview = self._previews[row.slide_id]
        return Change(_jpeg(preview.before), _jpeg(preview.after)) if preview else None

    def overview(self, row: SlideRow) -> Overview | None:
        if not (preview := self._previews[row.slide_id]):
            return None
        masks = None
        with suppress(*UNAVAILABLE):
            shares = read_shares(self._dataset.ledger(row.key), max_cells=2 * _SIDE)
            masks = _data_url(overlay(shares, preview.thumbnail.size), "png")
        return Overview(_jpeg(preview.thumbnail), masks)


def preview_of(dataset: Dataset, slide_id: str) -> Preview | None:
    with suppress(*UNAVAILABLE):
        preview = read_preview(dataset.ledger(slide_id))
        preview.thumbnail.load()
        return preview
    return None


def overlay(shares: Shares, proportions: tuple[int, int]) -> Image.Image:
    """The tissue outlined, and what was kept out of the fit hatched: a wash would pass for pen."""
    width, height = (max(round(side * _SIDE / max(proportions)), 1) for side in proportions)
    # Tissue is blurred more, or every small gap in it would get a ring.
    tissue = _covered(shares.tissue, (width, height), blur=2)
    ink, artefacts = (_covered(share, (width, height), blur=0) for share in (shares.ink, shares.artefacts))
    hatching = np.add.outer(np.arange(height), np.arange(width)) % _HATCH < 2
    marks = {
        "tissue": _edge(tissue),
        "artefacts": _edge(artefacts) | artefacts & hatching,
        "ink": _edge(ink) | ink & hatching,
    }
    layer = np.zeros((height, width, 4), np.uint8)
    for name, mark in marks.items():
        layer[mark] = ImageColor.getcolor(MASK_COLOURS[name], "RGBA")
    return Image.fromarray(layer)


def _covered(share: Floats, size: tuple[int, int], blur: float) -> Mask:
    levels = Image.fromarray((share * 255).astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)
    return np.asarray(levels.filter(ImageFilter.GaussianBlur(blur))) > 255 // 3


def _edge(mask: Mask) -> Mask:
    return mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)))


def _jpeg(image: Image.Image) -> str:
    return _data_url(image, "jpeg", quality=85)


def _data_url(image: Image.Image, format: str, **options: int) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
