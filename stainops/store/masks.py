"""A slide's stored masks, from which its tiles are chosen and scored.

The polygons that a person drew on a slide. They are stored by content, and so outlast any refit.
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
from stainops.formats.slide import image_file
from stainops.slides.annotations import Outlines, traced
from stainops.slides.survey import Survey
from stainops.stains.density import Floats
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.ledger import MASKS

_FINEST_CELL = 8  # stored pixels
_SHADE = 17  # sixteen shades, which compress far better than 256


@dataclass(frozen=True)
class MaskFractions:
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


def encode_masks(survey: Survey, width: int) -> bytes:
    """A PNG of the planes of `MaskFractions`, one below the other. `width` is the stored image's."""
    planes = []
    for field in fields(MaskFractions):
        plane = Image.fromarray(getattr(survey, field.name).view(np.uint8) * np.uint8(255))
        plane.thumbnail((max(width // _FINEST_CELL, 1), plane.height), Image.Resampling.BOX, None)
        planes.append(np.asarray(plane.point(lambda share: round(share / _SHADE))))
    stack = Image.fromarray(np.vstack(planes))
    stack.putpalette([shade for shade in range(0, 256, _SHADE) for _ in "RGB"])
    return image_file(stack, "PNG", compress_level=3)


def read_masks(ledger: Location) -> MaskFractions:
    return decode_masks((ledger / MASKS).read())


def decode_masks(png: bytes) -> MaskFractions:
    def shares(shades: NDArray[np.uint8]) -> Floats:
        return np.ascontiguousarray(shades, np.float32) / 255

    image = Image.open(io.BytesIO(png))
    if image.mode == "RGB":
        return MaskFractions(*upgrades.mask_planes(shares(np.asarray(image))))
    return MaskFractions(*map(shares, np.split(np.asarray(image.convert("L")), len(fields(MaskFractions)))))


def store_outlines(dataset: Dataset, outlines: Outlines) -> str | None:
    """Returns the value for `Description.outlines`."""
    areas = {kind: area.wkt for kind, area in vars(outlines).items() if area is not None}
    if not areas:
        return None
    text = json.dumps(areas)
    (dataset.ledger.outlines / digest(text)).write(text.encode())
    return digest(text)


def read_outlines(dataset: Dataset, name: str | None) -> Outlines:
    if name is None:
        return Outlines()
    text = ((dataset.ledger.outlines / name).read_if_present() or b"").decode(errors="replace")
    if digest(text) != name:
        raise DamagedError(
            "its edited masks are lost or damaged; give them to `stainops review --masks` again"
        )
    return Outlines(**{kind: shapely.from_wkt(area) for kind, area in json.loads(text).items()})
