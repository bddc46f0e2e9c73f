"""The before/after picture: a column for each centre, with a field as scanned above the same normalised."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

from stainops.errors import StainopsError
from stainops.formats.slide import Box
from stainops.report.page import PICTURE_ERRORS, preview_pair
from stainops.report.statistics import BeforeAfter, typical_slides, usable_slides
from stainops.store.dataset import Dataset
from stainops.store.images.reading import stored_images
from stainops.store.masks import read_masks
from stainops.store.records import Record
from stainops.store.tables import SlideRow

WIDTH = 1200
_MAX_CENTRES = 6
_MPP = 0.5  # At 20x, nuclei are distinct and some architecture is still visible.
_MARGIN, _GAP, _ROW_HEADING, _COLUMN_HEADING, _CORNER = 20, 10, 76, 34, 8
_MAX_HEIGHT = 300
_INK, _FAINT, _BLANK = "#241f2e", "#6b6577", "#f1eff4"


def before_after(dataset: Dataset, rows: Sequence[SlideRow]) -> Image.Image:
    """Draw one field of a typical slide from each centre, before and after normalisation.

    Args:
        dataset: The dataset that holds the slides.
        rows: Its slides, of which only the usable ones are shown. If they come from more than six
            centres, six are taken at even steps from the darkest to the palest.

    Returns:
        An RGB image, 1200 pixels wide.
    """
    slides = usable_slides(rows)
    centres = slides.split("centre") if slides else []
    chosen = typical_slides(centres, min(len(centres), _MAX_CENTRES))
    left, top = _MARGIN + _ROW_HEADING, _MARGIN + _COLUMN_HEADING
    width = (WIDTH - left - _MARGIN + _GAP) // max(len(chosen), 1) - _GAP
    height = min(width, _MAX_HEIGHT)
    tops = top, top + height + _GAP

    picture = Image.new("RGB", (WIDTH, tops[1] + height + _MARGIN), "white")
    draw = ImageDraw.Draw(picture)
    for y, heading in zip(tops, ("Before", "After"), strict=True):
        draw.text((left - 14, y + height // 2), heading, _INK, _font(heading), "rm")
    rounded = _rounded_mask(width, height)
    for column, row in enumerate(chosen):
        x = left + column * (width + _GAP)
        name = _shorten(row.centre, width)
        draw.text((x + width // 2, top - 12), name, _FAINT, _font(name), "ms")
        for y, field in zip(tops, _fields(dataset, row, width, height), strict=True):
            picture.paste(ImageOps.fit(field, (width, height), Image.Resampling.LANCZOS), (x, y), rounded)
    return picture


def _fields(dataset: Dataset, row: SlideRow, width: int, height: int) -> BeforeAfter[Image.Image]:
    """Return a field of a slide, falling back on its small preview if the source has changed or gone."""
    with suppress(StainopsError, *PICTURE_ERRORS):
        return _full_resolution_fields(dataset, row.slide_id, width, height)
    if pair := preview_pair(dataset, row):
        return pair
    blank = Image.new("RGB", (width, height), _BLANK)
    ImageDraw.Draw(blank).text((width // 2, height // 2), "no picture", _FAINT, _font(""), "mm")
    return BeforeAfter(blank, blank)


def _full_resolution_fields(
    dataset: Dataset, slide_id: str, width: int, height: int
) -> BeforeAfter[Image.Image]:
    plan = dataset.finished_plan(slide_id)
    record = plan.record
    box = _richest_box(dataset, record, width, height)
    source = dataset.open_source(record)
    before = next(record.read_source(source, [box]))
    if stored := stored_images(dataset.folder(slide_id), plan).get("normalized"):
        after = np.moveaxis(stored.read(0, box), 0, -1)
    else:
        after = dataset.manifest.colour_map(plan.profile).normalize(before)
    return BeforeAfter(Image.fromarray(before), Image.fromarray(after))


def _richest_box(dataset: Dataset, record: Record, width: int, height: int) -> Box:
    """Return the box of the given shape that holds the most clean tissue, in stored pixels."""
    zoom = min(max(_MPP / (record.mpp or _MPP), 1), record.width / width, record.height / height)
    width, height = max(int(width * zoom), 1), max(int(height * zoom), 1)
    tissue = read_masks(dataset.ledger.slide(record.key)).tissue
    cell = record.width / tissue.shape[1]
    window = max(height // cell, 1), max(width // cell, 1)
    richness = ndimage.uniform_filter(tissue, window, mode="constant")
    row, column = np.unravel_index(richness.argmax(), richness.shape)
    x = np.clip((column + 0.5) * cell - width / 2, 0, record.width - width)
    y = np.clip((row + 0.5) * cell - height / 2, 0, record.height - height)
    return Box(int(x), int(y), width, height)


def _rounded_mask(width: int, height: int, oversampling: int = 4) -> Image.Image:
    mask = Image.new("L", (width * oversampling, height * oversampling))
    ImageDraw.Draw(mask).rounded_rectangle(
        (0, 0, mask.width - 1, mask.height - 1), _CORNER * oversampling, 255
    )
    return mask.reduce(oversampling)


def _font(text: str, size: int = 20) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's font, which is the same everywhere, or a system font if the text is not ASCII."""
    for name in () if text.isascii() else ("DejaVuSans.ttf", "Arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size - 2)
    return ImageFont.load_default(size)


def _shorten(name: str, width: int) -> str:
    """Return a name on one line, cut off with an ellipsis if it is over `width` pixels wide."""
    name = " ".join(name.split())[:width]
    font = _font(name)
    if font.getlength(name) <= width:
        return name
    while font.getlength(f"{name}...") > width:
        name = name[:-1]
    return f"{name}..."
