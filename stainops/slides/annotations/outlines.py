"""The areas that correct a slide's masks.

`Outlines` holds them, and exports them for QuPath. `fill_area` and `trace_mask` convert between an area and
a mask.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely
from shapely import Geometry, affinity

from stainops.errors import SetupError
from stainops.slides.annotations.drawing import IGNORE
from stainops.stains.density import Mask

# QuPath shows each field of `Outlines` under this class name, in this colour.
_OUTLINE_CLASSES = {
    "tissue": ("Tissue", (0, 135, 90)),
    "pen": ("Pen", (0, 180, 255)),
    "excluded": (IGNORE, (180, 180, 180)),
}
_FIELD_BY_CLASS = {
    "tissue": "tissue",
    "pen": "pen",
    "ignore": "excluded",
    "exclude": "excluded",
    "excluded": "excluded",
}


@dataclass(frozen=True)
class Outlines:
    """The areas, in level-0 pixels, that correct a slide's masks. An area that was not drawn is None."""

    tissue: Geometry | None = None
    """The area that replaces the detected section. Pen that is detected inside it is ignored."""
    pen: Geometry | None = None
    """The area that counts as pen, in addition to the pen that is detected."""
    excluded: Geometry | None = None
    """The area that is left out of both the fit and the tile index."""

    @classmethod
    def of(cls, regions: Iterable[tuple[str, Geometry]]) -> Self:
        """Merge (class name, shape) pairs into outlines, and raise `SetupError` for an unknown class."""
        shapes = defaultdict(list)
        for name, shape in regions:
            if (kind := _FIELD_BY_CLASS.get(name.casefold().strip(" *"))) is None:
                known = ", ".join(name for name, _ in _OUTLINE_CLASSES.values())
                raise SetupError(f"a region has the class {name!r}; give each one of {known}")
            shapes[kind].append(shape)
        return cls(**{kind: shapely.union_all(parts) for kind, parts in shapes.items()})

    def features(self, origin: tuple[float, float] = (0, 0)) -> list[dict[str, Any]]:
        """Return a GeoJSON feature for each area, measured from the slide's `origin` as QuPath expects."""
        return [
            {
                "type": "Feature",
                "geometry": affinity.translate(area, -origin[0], -origin[1]).__geo_interface__,
                "properties": {"objectType": "annotation", "classification": {"name": name, "color": colour}},
            }
            for kind, (name, colour) in _OUTLINE_CLASSES.items()
            if (area := getattr(self, kind)) is not None
        ]


def fill_area(area: Geometry | None, shape: tuple[int, ...], downsample: float) -> Mask:
    """Return a mask of the pixels whose centres lie in `area`.

    The mask's height and width are the first two values of `shape`. Each of its pixels is `downsample`
    level-0 pixels wide.
    """
    height, width = shape[:2]
    if area is None:
        return np.zeros((height, width), bool)
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(area)))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = points / downsample - 0.5
    is_edge = ring[:-1] == ring[1:]
    (x0, y0), (x1, y1) = points[:-1][is_edge].T, points[1:][is_edge].T

    # A pixel is inside if an odd number of edges cross its row to its left.
    first, last = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(np.intp)
    counts = last - first
    edge = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edge)) - (counts.cumsum() - last)[edge]
    xs = x0[edge] + (rows - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(xs).clip(0, width).astype(np.intp)), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def trace_mask(mask: Mask, width: float, height: float) -> Geometry | None:
    """Return the area that a mask covers when stretched to `width` by `height`, or None if it is empty.

    The outline follows the edges of the pixels, so `fill_area` recovers the mask exactly.
    """
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    if not rows.size:
        return None
    runs = shapely.union_all(shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1))
    return affinity.scale(runs.simplify(0), width / mask.shape[1], height / mask.shape[0], origin=(0, 0))
