"""A slide's small pictures, ready to be put inside the page."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageFilter

from stainops.errors import StorageError
from stainops.report.groups import Change
from stainops.stains.density import Floats
from stainops.store.dataset import Dataset
from stainops.store.previews import Preview, Shares, read_preview, read_shares
from stainops.store.tables import SlideRow

# The last two are what Pillow raises for some damaged files.
UNAVAILABLE = (StorageError, OSError, SyntaxError, ValueError)
MASK_COLOURS = {"tissue": "#00875a", "artefacts": "#ffb000", "ink": "#00b4ff"}
_SIDE = 256
_WASH = 150  # opacity, of 255


class Thumbnails:
    """Data URLs for the slides asked for. What is missing or damaged is None."""

    def __init__(self, dataset: Dataset, rows: Sequence[SlideRow]) -> None:
        self._dataset = dataset
        ids = list({row.slide_id for row in rows})
        fetched = dataset.root.each(lambda slide_id: preview_of(dataset, slide_id), ids)
        self._previews = dict(zip(ids, fetched, strict=True))

    def patches(self, row: SlideRow) -> Change[str] | None:
        preview = self._previews[row.slide_id]
        return preview and Change(_data_url(preview.before), _data_url(preview.after))

    def masks(self, row: SlideRow) -> str | None:
        """Masks are read one at a time, since a large slide's take 50 MB."""
        if preview := self._previews[row.slide_id]:
            with suppress(*UNAVAILABLE):
                return _data_url(overlay(preview.thumbnail, read_shares(self._dataset.ledger(row.slide_id))))
        return None


def preview_of(dataset: Dataset, slide_id: str) -> Preview | None:
    with suppress(*UNAVAILABLE):
        preview = read_preview(dataset.ledger(slide_id))
        preview.thumbnail.load()
        return preview
    return None


def overlay(thumbnail: Image.Image, shares: Shares) -> Image.Image:
    """The tissue outlined, and what was kept out of the fit washed with colour."""
    width, height = (max(round(side * _SIDE / max(thumbnail.size)), 1) for side in thumbnail.size)
    picture = thumbnail.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    for name in ("artefacts", "ink"):
        picture.paste(MASK_COLOURS[name], mask=_scaled(getattr(shares, name), picture.size, _WASH))
    # Blurred first, or every small gap in the tissue would get a ring.
    tissue = _scaled(shares.tissue, picture.size, 255).filter(ImageFilter.GaussianBlur(1.5))
    inside = np.asarray(tissue) > 255 // 3
    padded = np.pad(inside, 1)
    core = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).all(axis=(2, 3))
    picture.paste(MASK_COLOURS["tissue"], mask=Image.fromarray(inside & ~core))
    return picture


def _scaled(share: Floats, size: tuple[int, int], opacity: int) -> Image.Image:
    step = max(max(share.shape) // (2 * _SIDE), 1)
    levels = (share[::step, ::step] * opacity).astype(np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.BILINEAR)


def _data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
