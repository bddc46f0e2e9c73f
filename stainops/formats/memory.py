"""Images in memory: as a slide, pasted on one another, and as the bytes of a file."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from stainops.formats.slide import Box, Level, Slide
from stainops.stains.density import RGB


class ArraySlide(Slide):
    def __init__(self, rgb: RGB, mpp: float | None = None, format: str = "array") -> None:
        self.rgb = rgb
        self.levels = (Level(rgb.shape[1], rgb.shape[0], 1.0),)
        self.mpp = mpp
        self.format = format

    def read_boxes(self, level: int, boxes: Sequence[Box]) -> Iterator[RGB]:
        for box in boxes:
            pixels = glass(box)
            paste(self.rgb, -box.x, -box.y, pixels)
            yield pixels


def paste(image: RGB, x: int, y: int, canvas: RGB) -> None:
    """Copy whatever part of `image`, with its corner at (x, y), falls on `canvas`."""
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + image.shape[1], canvas.shape[1]), min(y + image.shape[0], canvas.shape[0])
    if left < right and top < bottom:
        canvas[top:bottom, left:right] = image[top - y : bottom - y, left - x : right - x]


def glass(box: Box) -> RGB:
    """White pixels, to paste on."""
    return np.full((box.height, box.width, 3), 255, np.uint8)


def image_file(image: Image.Image, format: str, **options: Any) -> bytes:
    """The content of the file that Pillow would save."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
