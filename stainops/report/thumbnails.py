"""The few pictures that lie inside the page, so that its summary needs no other file."""

import base64
from collections.abc import Sequence
from contextlib import suppress

from PIL import Image

from stainops.errors import StorageError
from stainops.formats.memory import image_file
from stainops.report.groups import Change
from stainops.store.dataset import Dataset
from stainops.store.previews import typical_tile
from stainops.store.tables import SlideRow

# The last two are what Pillow raises for some damaged files.
UNAVAILABLE = (StorageError, OSError, SyntaxError, ValueError)


def tile_pair(dataset: Dataset, row: SlideRow) -> Change[Image.Image] | None:
    """A typical tile of the slide. None if its preview is missing or damaged."""
    with suppress(*UNAVAILABLE):
        return Change(*typical_tile(dataset.ledger(row.key)))
    return None


def embedded_pairs(dataset: Dataset, rows: Sequence[SlideRow]) -> list[tuple[SlideRow, Change[str] | None]]:
    """Each slide with its pair as data URLs."""
    pairs = dataset.root.each(lambda row: tile_pair(dataset, row), rows)
    return [(row, pair and Change(*map(_data_url, pair))) for row, pair in zip(rows, pairs, strict=True)]


def _data_url(image: Image.Image) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(image_file(image, 'JPEG', quality=85)).decode()}"
