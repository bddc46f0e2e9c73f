"""Open a slide, whatever its format."""

from collections.abc import Sequence

import numpy as np
import tiffslide
from PIL import Image

from stainops.slides.memory import ArraySlide
from stainops.slides.slide import Slide
from stainops.storage import Entry


def open_slide(files: Sequence[Entry], mpp: float | None = None) -> Slide:
    """Open the slide held by `files`: one file, or the instances of a DICOM series.

    `mpp`, from the cohort table, takes the place of the file's own.
    """
    path = files[0].location.path
    if path.endswith((".png", ".jpg")):
        return ArraySlide(np.array(Image.open(path).convert("RGB")), mpp)
    slide = tiffslide.TiffSlide(path)
    pixels = slide.read_region((0, 0), 0, slide.dimensions, as_array=True)
    return ArraySlide(pixels[..., :3], mpp or slide.properties.get("tiffslide.mpp-x"))
