"""The small pictures kept for each slide: its masks for the tile index, and previews for the report."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Floats
from stainops.storage import Location

MASKS = "masks.png"
THUMBNAIL = 256
_FINEST_MASK_CELL = 8  # stored pixels
_SHARE_STEP = 17  # sixteen shades, which compress far better than 256


@dataclass(frozen=True)
class Shares:
    """How much of each cell is what, from 0 to 1. The grid spans the whole slide, edge to edge."""

    tissue: Floats
    ink: Floats
    artefacts: Floats
    """All that was kept out of the fit, ink included."""


@dataclass(frozen=True)
class Preview:
    thumbnail: Image.Image
    before: Image.Image
    after: Image.Image


def pictures(survey: Survey, width: int, before: RGB, after: RGB) -> dict[str, bytes]:
    """The files for a slide's ledger. `width` is the stored image's; the others show one patch."""
    masks = np.stack([survey.tissue, survey.ink, survey.artefacts], axis=-1).view(np.uint8) * np.uint8(255)
    shares = Image.fromarray(masks)
    shares.thumbnail((max(width // _FINEST_MASK_CELL, 1), shares.height), Image.Resampling.BOX, None)
    stepped = shares.point(lambda share: round(share / _SHARE_STEP) * _SHARE_STEP)

    thumbnail = Image.fromarray(survey.overview)
    thumbnail.thumbnail((THUMBNAIL, THUMBNAIL))
    pair = Image.fromarray(np.hstack([before, after]))
    return {
        MASKS: _encoded(stepped, "PNG"),
        "thumbnail.jpg": _encoded(thumbnail, "JPEG", quality=80),
        "example.jpg": _encoded(pair, "JPEG", quality=85),
    }


def read_shares(ledger: Location, max_cells: int | None = None) -> Shares:
    """`max_cells` bounds each side of the grid. A large slide's whole grid takes 50 MB."""
    masks = _decoded(ledger / MASKS)
    if max_cells:
        masks.thumbnail((max_cells, max_cells), Image.Resampling.BOX, None)
    return Shares(*np.moveaxis(np.asarray(masks, np.float32) / 255, -1, 0))


def read_preview(ledger: Location) -> Preview:
    pair = _decoded(ledger / "example.jpg")
    half = pair.width // 2
    before, after = (pair.crop((left, 0, left + half, pair.height)) for left in (0, half))
    return Preview(_decoded(ledger / "thumbnail.jpg"), before, after)


def _encoded(image: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def _decoded(location: Location) -> Image.Image:
    return Image.open(io.BytesIO(location.read()))
