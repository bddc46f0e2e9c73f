"""A slide's masks in the ledger: those that the survey found, and those that a person edited.

The survey's masks are one PNG, from which tiles are chosen and scored. Edited masks are polygons. They are
stored under their digest and not in the slide's folder, so they survive when the slide is fitted again.
"""

import io
import json
from dataclasses import dataclass, fields

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from stainops.digests import digest
from stainops.errors import DamagedError
from stainops.formats.slide import encode_image
from stainops.slides.annotations import Outlines, trace_mask
from stainops.slides.survey import Survey
from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.ledger import MASKS

_FINEST_CELL = 8  # the smallest width of a mask's cell, in stored pixels
_SHADE = 17  # This step gives sixteen shades of grey, which compress far better than 256.


@dataclass(frozen=True)
class MaskFractions:
    """The fraction of each cell that each mask of `Survey` covers, from 0 to 1.

    Each field is a (rows, columns) float32 grid that spans the whole slide.
    """

    section: Floats
    tissue: Floats
    fat: Floats
    ink: Floats
    folds: Floats
    artefacts: Floats
    excluded: Floats

    def outlines(self, width: float, height: float) -> Outlines:
        """Return the section, ink and excluded masks as polygons, on a source of this size in pixels."""
        planes = self.section, self.ink, self.excluded
        return Outlines(*(trace_mask(plane > 0.5, width, height) for plane in planes))


def encode_masks(survey: Survey, width: int) -> bytes:
    """Return a PNG of the planes of `MaskFractions`, stacked vertically, for a stored image `width` wide."""
    planes = []
    for field in fields(MaskFractions):
        plane = Image.fromarray(getattr(survey, field.name).view(np.uint8) * np.uint8(255))
        plane.thumbnail((max(width // _FINEST_CELL, 1), plane.height), Image.Resampling.BOX, None)
        planes.append(np.asarray(plane.point(lambda fraction: round(fraction / _SHADE))))
    stack = Image.fromarray(np.vstack(planes))
    stack.putpalette([shade for shade in range(0, 256, _SHADE) for _ in "RGB"])
    return encode_image(stack, "PNG", compress_level=3)


def read_masks(ledger: Location) -> MaskFractions:
    """Return the masks that are stored in a slide's ledger folder."""
    return decode_masks((ledger / MASKS).read())


def decode_masks(png: bytes) -> MaskFractions:
    """Return the masks in a PNG that `encode_masks` made."""

    def fractions(shades: NDArray[np.uint8]) -> Floats:
        return np.ascontiguousarray(shades, np.float32) / 255

    image = Image.open(io.BytesIO(png))
    if image.mode == "RGB":
        return MaskFractions(*upgrades.mask_planes(fractions(np.asarray(image))))
    planes = np.split(np.asarray(image.convert("L")), len(fields(MaskFractions)))
    return MaskFractions(*map(fractions, planes))


def store_outlines(dataset: Dataset, outlines: Outlines) -> str | None:
    """Store a slide's edited masks, and return their digest for `Description.outlines`, or None if empty."""
    areas = {kind: area.wkt for kind, area in vars(outlines).items() if area is not None}
    if not areas:
        return None
    text = json.dumps(areas)
    (dataset.ledger.outlines / digest(text)).write(text.encode())
    return digest(text)


def read_outlines(dataset: Dataset, name: str | None) -> Outlines:
    """Return the edited masks whose digest is `name`. Raises `DamagedError` if they are lost or damaged."""
    if name is None:
        return Outlines()
    text = ((dataset.ledger.outlines / name).read_if_present() or b"").decode(errors="replace")
    if digest(text) != name:
        raise DamagedError(
            "its edited masks are lost or damaged; give them to `stainops review --masks` again"
        )
    return Outlines(**{kind: shapely.from_wkt(area) for kind, area in json.loads(text).items()})
