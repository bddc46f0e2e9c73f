"""One picture of what normalising did: a column for each centre, before above after.

The few pictures that lie inside the page, so that its summary needs no other file.
"""

import base64
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

from stainops.errors import StainopsError, StorageError
from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, image_file
from stainops.report.statistics import Change, typical_slides, usable_slides
from stainops.store.dataset import Dataset
from stainops.store.images.reading import stored_images
from stainops.store.masks import read_masks
from stainops.store.previews import typical_tile
from stainops.store.records import Record
from stainops.store.tables import SlideRow

WIDTH = 1200
MAX_CENTRES = 6
_MPP = 0.5  # a 20x objective: nuclei are distinct, and there is still some architecture
_MARGIN, _GAP, _ROW_HEADING, _COLUMN_HEADING, _CORNER = 20, 10, 76, 34, 8
_MAX_HEIGHT = 300
_INK, _FAINT, _BLANK = "#241f2e", "#6b6577", "#f1eff4"


def before_after(dataset: Dataset, rows: Sequence[SlideRow]) -> Image.Image:
    """A field of each centre's typical slide. Of many centres, the choice runs from darkest to palest."""
    slides = usable_slides(rows)
    centres = slides.split("centre") if slides else []
    chosen = typical_slides(centres, min(len(centres), MAX_CENTRES))
    left, top = _MARGIN + _ROW_HEADING, _MARGIN + _COLUMN_HEADING
    width = (WIDTH - left - _MARGIN + _GAP) // max(len(chosen), 1) - _GAP
    height = min(width, _MAX_HEIGHT)
    tops = top, top + height + _GAP

    picture = Image.new("RGB", (WIDTH, tops[1] + height + _MARGIN), "white")
    draw = ImageDraw.Draw(picture)
    for y, heading in zip(tops, ("Before", "After"), strict=True):
        draw.text((left - 14, y + height // 2), heading, _INK, _font(heading), "rm")
    rounded = _rounded(width, height)
    for column, row in enumerate(chosen):
        x = left + column * (width + _GAP)
        name = _shortened(row.centre, width)
        draw.text((x + width // 2, top - 12), name, _FAINT, _font(name), "ms")
        for y, field in zip(tops, _fields(dataset, row, width, height), strict=True):
            picture.paste(ImageOps.fit(field, (width, height), Image.Resampling.LANCZOS), (x, y), rounded)
    return picture


def _fields(dataset: Dataset, row: SlideRow, width: int, height: int) -> Change[Image.Image]:
    """Sharp pixels while the source is as it was, and otherwise the slide's small preview."""
    with suppress(StainopsError, *UNAVAILABLE):
        return _sharp_fields(dataset, row.slide_id, width, height)
    if pair := tile_pair(dataset, row):
        return pair
    blank = Image.new("RGB", (width, height), _BLANK)
    ImageDraw.Draw(blank).text((width // 2, height // 2), "no picture", _FAINT, _font(""), "mm")
    return Change(blank, blank)


def _sharp_fields(dataset: Dataset, slide_id: str, width: int, height: int) -> Change[Image.Image]:
    plan = dataset.finished(slide_id)
    record = plan.record
    box = _richest_box(dataset, record, width, height)
    source = dataset.open_source(record)
    before = next(read_scaled(source, record.downsample, [box], record.conventions.filter))
    if stored := stored_images(dataset.folder(slide_id), plan).get("normalized"):
        after = np.moveaxis(stored.read(0, box), 0, -1)
    else:
        after = dataset.manifest.colour_map(plan.profile).normalize(before)
    return Change(Image.fromarray(before), Image.fromarray(after))


def _richest_box(dataset: Dataset, record: Record, width: int, height: int) -> Box:
    """The box of that shape that holds the most clean tissue, in stored pixels."""
    zoom = min(max(_MPP / (record.mpp or _MPP), 1), record.width / width, record.height / height)
    width, height = max(int(width * zoom), 1), max(int(height * zoom), 1)
    tissue = read_masks(dataset.ledger.slide(record.key)).tissue
    cell = record.width / tissue.shape[1]
    richness = ndimage.uniform_filter(
        tissue, (max(height // cell, 1), max(width // cell, 1)), mode="constant"
    )
    row, column = np.unravel_index(richness.argmax(), richness.shape)
    x = np.clip((column + 0.5) * cell - width / 2, 0, record.width - width)
    y = np.clip((row + 0.5) * cell - height / 2, 0, record.height - height)
    return Box(int(x), int(y), width, height)


def _rounded(width: int, height: int, fineness: int = 4) -> Image.Image:
    mask = Image.new("L", (width * fineness, height * fineness))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, mask.width - 1, mask.height - 1), _CORNER * fineness, 255)
    return mask.reduce(fineness)


def _font(text: str, size: int = 20) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font is the same everywhere, but has no accents."""
    for name in () if text.isascii() else ("DejaVuSans.ttf", "Arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size - 2)
    return ImageFont.load_default(size)


def _shortened(name: str, width: int) -> str:
    name = " ".join(name.split())[:width]
    font = _font(name)
    if font.getlength(name) <= width:
        return name
    while font.getlength(f"{name}...") > width:
        name = name[:-1]
    return f"{name}..."


# The last two are what Pillow raises for some damaged files.
UNAVAILABLE = (StorageError, OSError, SyntaxError, ValueError)


def tile_pair(dataset: Dataset, row: SlideRow) -> Change[Image.Image] | None:
    """A typical tile of the slide. None if its preview is missing or damaged."""
    with suppress(*UNAVAILABLE):
        return Change(*typical_tile(dataset.ledger.slide(row.key)))
    return None


def embedded_pairs(dataset: Dataset, rows: Sequence[SlideRow]) -> list[tuple[SlideRow, Change[str] | None]]:
    """Each slide with its pair as data URLs."""
    pairs = dataset.root.each(lambda row: tile_pair(dataset, row), rows)
    return [(row, pair and Change(*map(_data_url, pair))) for row, pair in zip(rows, pairs, strict=True)]


def _data_url(image: Image.Image) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(image_file(image, 'JPEG', quality=85)).decode()}"
