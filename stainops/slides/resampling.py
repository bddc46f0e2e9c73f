"""A slide seen at any scale."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from stainops.slides.slide import Box, Slide
from stainops.stains.density import RGB


def scaled_size(slide: Slide, downsample: float) -> tuple[int, int]:
    """The (width, height) of the slide in pixels that are `downsample` level-0 pixels wide."""
    return max(round(slide.width / downsample), 1), max(round(slide.height / downsample), 1)


def read_scaled(slide: Slide, downsample: float, boxes: Sequence[Box]) -> Iterator[RGB]:
    """Yield boxes of the slide at 1 / `downsample` of level 0's size, area-averaged from the best level.

    Boxes are in scaled pixels. A pixel's value does not depend on the box it is read in.
    """
    fitting = [i for i, level in enumerate(slide.levels) if level.downsample <= downsample * 1.001]
    index = max(fitting, default=0)
    step = downsample / slide.levels[index].downsample
    covers = [
        Box(int(x * step), int(y * step), math.ceil(w * step) + 1, math.ceil(h * step) + 1)
        for x, y, w, h in boxes
    ]
    for (x, y, w, h), pixels in zip(boxes, slide.read_boxes(index, covers), strict=True):
        left, top = x * step % 1, y * step % 1
        window = (left, top, left + w * step, top + h * step)
        yield np.array(Image.fromarray(pixels).resize((w, h), Image.Resampling.BOX, window))
