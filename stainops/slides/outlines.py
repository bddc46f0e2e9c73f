"""What a person has drawn on a slide, as masks; and masks as polygons for QuPath to edit."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely
from shapely import Geometry, affinity

from stainops.errors import SetupError
from stainops.stains.density import Mask

# The class of each outline in QuPath, and its colour there.
CLASSES = {
    "tissue": ("Tissue", (0, 135, 90)),
    "pen": ("Pen", (0, 180, 255)),
    "excluded": ("Ignore*", (180, 180, 180)),
}
_SPELLINGS = {
    "tissue": "tissue",
    "pen": "pen",
    "ignore": "excluded",
    "exclude": "excluded",
    "excluded": "excluded",
}


@dataclass(frozen=True)
class Outlines:
    """Areas in pixels of a slide's level 0. None is an area that was not drawn."""

    tissue: Geometry | None = None
    """Takes the place of the section that was found. No pen is found within it."""
    pen: Geometry | None = None
    """Pen, besides what is found."""
    excluded: Geometry | None = None
    """Neither fitted nor tiled."""

    @classmethod
    def of(cls, regions: Iterable[tuple[str, Geometry]]) -> Self:
        """From shapes and the names of their classes."""
        shapes = defaultdict(list)
        for name, shape in regions:
            if (kind := _SPELLINGS.get(name.casefold().strip(" *"))) is None:
                known = ", ".join(name for name, _ in CLASSES.values())
                raise SetupError(f"a region has the class {name!r}; give each one of {known}")
            shapes[kind].append(shape)
        return cls(**{kind: shapely.union_all(parts) for kind, parts in shapes.items()})

    def features(self, origin: tuple[float, float] = (0, 0)) -> list[dict[str, Any]]:
        """GeoJSON features, one for each area. QuPath counts from the `origin` of the slide's bounds."""
        return [
            {
                "type": "Feature",
                "geometry": affinity.translate(area, -origin[0], -origin[1]).__geo_interface__,
                "properties": {"objectType": "annotation", "classification": {"name": name, "color": colour}},
            }
            for kind, (name, colour) in CLASSES.items()
            if (area := getattr(self, kind)) is not None
        ]


def filled(area: Geometry | None, shape: tuple[int, ...], downsample: float) -> Mask:
    """The pixels whose centres lie in `area`, each of them `downsample` level-0 pixels wide."""
    height, width = shape[:2]
    if area is None:
        return np.zeros((height, width), bool)
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(area)))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = points / downsample - 0.5
    joined = ring[:-1] == ring[1:]
    (x0, y0), (x1, y1) = points[:-1][joined].T, points[1:][joined].T

    # A pixel is inside if an odd number of edges cross its row to its left.
    first, last = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(np.intp)
    counts = last - first
    edge = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edge)) - (counts.cumsum() - last)[edge]
    xs = x0[edge] + (rows - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(xs).clip(0, width).astype(np.intp)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def traced(mask: Mask, width: float, height: float) -> Geometry | None:
    """The area of a mask that spans `width` by `height`. `filled` gives the mask back."""
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    if not rows.size:
        return None
    runs = shapely.union_all(shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1))
    area = runs.simplify(0)
    return affinity.scale(area, width / mask.shape[1], height / mask.shape[0], origin=(0, 0))
