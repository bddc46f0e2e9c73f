"""A slide's stored masks, from which its tiles are chosen and scored."""

import io
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops.formats.memory import image_file
from stainops.slides.outlines import Outlines, traced
from stainops.slides.survey import Survey
from stainops.stains.density import Floats
from stainops.storage import Location

MASKS = "masks.png"
_FINEST_CELL = 8  # stored pixels
_SHADE = 17  # sixteen shades, which compress far better than 256


@dataclass(frozen=True)
class Shares:
    """How much of each cell lies in each mask of `Survey`, from 0 to 1. The grid spans the whole slide."""

    section: Floats
    tissue: Floats
    fat: Floats
    ink: Floats
    folds: Floats
    artefacts: Floats
    excluded: Floats

    def outlines(self, width: float, height: float) -> Outlines:
        """The masks as polygons, on a source of that size."""
        planes = self.section, self.ink, self.excluded
        return Outlines(*(traced(plane > 0.5, width, height) for plane in planes))


def encoded_shares(survey: Survey, width: int) -> bytes:
    """A PNG of the planes of `Shares`, one below the other. `width` is the stored image's."""
    planes = []
    for field in fields(Shares):
        plane = Image.fromarray(getattr(survey, field.name).view(np.uint8) * np.uint8(255))
        plane.thumbnail((max(width // _FINEST_CELL, 1), plane.height), Image.Resampling.BOX, None)
        planes.append(np.asarray(plane.point(lambda share: round(share / _SHADE))))
    stack = Image.fromarray(np.vstack(planes))
    stack.putpalette([shade for shade in range(0, 256, _SHADE) for _ in "RGB"])
    return image_file(stack, "PNG", compress_level=3)


def read_shares(ledger: Location) -> Shares:
    return decoded_shares((ledger / MASKS).read())


def decoded_shares(png: bytes) -> Shares:
    def shares(shades: NDArray[np.uint8]) -> Floats:
        return np.ascontiguousarray(shades, np.float32) / 255

    image = Image.open(io.BytesIO(png))
    if image.mode == "RGB":  # format 1
        tissue, ink, artefacts = map(shares, np.moveaxis(np.asarray(image), -1, 0))
        none = np.zeros_like(tissue)
        return Shares((tissue + artefacts - ink).clip(0, 1), tissue, none, ink, none, artefacts, none)
    return Shares(*map(shares, np.split(np.asarray(image.convert("L")), len(fields(Shares)))))
