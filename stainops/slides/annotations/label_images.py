"""Reading of images whose pixels are labels: a TIFF or PNG of numbers, palette indices or flat colours.

The slide readers fetch, decode and assemble the tiles. They deliver three bytes a pixel, and 255 where a
tile is absent, so a label travels through them as three inverted bytes, and an absent one comes out as 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngImageFile
from tifffile import PHOTOMETRIC

from stainops.errors import UnreadableError
from stainops.formats import limits
from stainops.formats.codecs import ColourSpace, Samples
from stainops.formats.header_file import HeaderFile
from stainops.formats.recognition import PNG, TIFF, format_of
from stainops.formats.slide import ArraySlide, Box, Level, Slide
from stainops.formats.tiff.opening import tiff_layout
from stainops.formats.tiff.pages import grid_of
from stainops.formats.tiff.pyramid import build_pyramid
from stainops.formats.tiles import TiledSlide
from stainops.stains.density import RGB
from stainops.storage import Entry

_NOT_LABELS = "its pixels are neither whole numbers nor 8-bit RGB; save it as 8-bit greyscale"


@dataclass(frozen=True)
class LabelImage:
    """A pyramid of labels."""

    _packed: Slide
    is_colour: bool
    """Whether a label is red + 256 x green + 65,536 x blue, and not a grey value or a palette index."""

    @property
    def levels(self) -> tuple[Level, ...]:
        return self._packed.levels

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[NDArray[np.uint32]]:
        """Yield each box's (height, width) labels. What is absent, transparent or outside the image is 0."""
        for packed in self._packed.read_boxes(level, boxes):
            labels = np.zeros((*packed.shape[:2], 4), np.uint8)
            np.invert(packed, out=labels[..., :3])
            yield labels.view("<u4")[..., 0]


class _Packing(ColourSpace):
    """The conversion of samples to three inverted bytes. A second or fourth sample is an alpha."""

    def matches(self, samples: Samples) -> bool:
        return True

    def to_rgb(self, samples: Samples) -> RGB:
        is_colour = samples.shape[2] > 2
        if samples.min() < 0 or int(samples.max()) >> (8 if is_colour else 24):
            raise UnreadableError("its values are negative or too large; number the classes from 1")
        packed = np.zeros((*samples.shape[:2], 3), np.uint8)
        for byte in range(3 if is_colour else min(samples.itemsize, 3)):
            packed[..., byte] = samples[..., byte] if is_colour else samples[..., 0] >> np.uint8(8 * byte)
        if samples.shape[2] in (2, 4):
            packed[samples[..., -1] == 0] = 0
        return np.invert(packed, out=packed)


def open_label_image(entry: Entry) -> LabelImage:
    """Open a TIFF or PNG of labels. It raises the same errors as `open_slide`."""
    file = HeaderFile(entry)
    format = format_of(file) if file.size else None
    if format not in (TIFF, PNG):
        raise UnreadableError("the file is neither a TIFF nor a PNG; save it as one of those")
    with file.translate_errors():
        return _open_tiff(file) if format == TIFF else _open_png(file)


def _open_tiff(file: HeaderFile) -> LabelImage:
    with tiff_layout(file) as layout:
        if isinstance(layout, str):
            raise UnreadableError(_NOT_LABELS)
        images = layout.regions[0].images
        full = images[0][0]
        count = full.samplesperpixel * len(images[0])
        is_whole = full.dtype is not None and full.dtype.kind in "biu"
        if not is_whole or count > 4 or len(images[0]) == 2 or full.photometric == PHOTOMETRIC.SEPARATED:
            raise UnreadableError(_NOT_LABELS)
        alike = [pages for pages in images if pages[0].samplesperpixel == full.samplesperpixel]
        pyramid = build_pyramid(
            [[grid_of(file.entry, pages, _Packing())] for pages in alike], layout.spacings
        )
    return LabelImage(TiledSlide(TIFF, pyramid, None, has_icc=False), is_colour=count > 2)


def _open_png(file: HeaderFile) -> LabelImage:
    """Open a PNG with Pillow, which gives a palette's indices where the slide reader gives its colours."""
    file.seek(0)
    image = PngImageFile(file)  # type: ignore[arg-type]
    bands = len(image.getbands())
    limits.check_tile(*image.size, image.width * image.height * (8 if bands > 1 else 5))
    samples = np.atleast_3d(np.asarray(image))
    image.close()
    return LabelImage(ArraySlide(_Packing().to_rgb(samples)), is_colour=bands > 2)
