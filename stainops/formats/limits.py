"""How large a slide may be: far above real slides, and checked before any pixel is read.

Which stated pixel sizes to believe.
"""

import math

from stainops.errors import UnreadableError
from stainops.settings import COARSEST_MPP, FINEST_MPP

MAX_SIDE = 1_000_000
MAX_PIXELS = 200 * 10**9
MAX_TILES = 4_000_000
MAX_IMAGES = 4096
"""In one file."""
MAX_HEADER_BYTES = 128 * 10**6
MAX_TILE_PIXELS = 120 * 10**6
"""A strip or a plain image counts as a tile, since it too can only be decoded whole."""
MAX_TILE_BYTES = 600 * 10**6
"""The memory it may take to decode one, which leaves a worker under 1 GiB."""


def check_dimensions(width: int, height: int) -> None:
    if min(width, height) < 1 or max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise UnreadableError(
            f"the header claims {width:,} x {height:,} pixels, and the limit is {MAX_SIDE:,} a side and "
            f"{MAX_PIXELS // 10**9} gigapixels; the file is probably damaged"
        )


def check_tile_count(count: int) -> None:
    if count > MAX_TILES:
        raise UnreadableError(
            f"the header claims {count:,} tiles, and the limit is {MAX_TILES:,}; the file is probably damaged"
        )


def check_header(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise UnreadableError(
            f"the header is over the limit of {MAX_HEADER_BYTES // 10**6} MB; the file is probably damaged"
        )


def check_tile(width: int, height: int, memory: int) -> None:
    if width * height > MAX_TILE_PIXELS or memory > MAX_TILE_BYTES:
        raise UnreadableError(
            f"{width:,} x {height:,} pixels would have to be decoded in one piece, and the limit is "
            f"{MAX_TILE_PIXELS // 10**6} megapixels and {MAX_TILE_BYTES // 10**6} MB of memory; "
            "save the image as a tiled TIFF"
        )


MICRONS_PER_INCH = 25_400
COARSEST_FROM_DENSITY = 10.0
"""For a size worked out from dots per inch, which image editors fill in with that of a screen or printer."""

_PRINTER_DPI = (3000, 3200, 3600, 4000, 4800, 6400, 7200, 9600)
_SQUARE = 0.02


def plausible_mpp(x: float | str | None, y: float | str | None = None) -> float | None:
    """µm per pixel from a header's width and height of a pixel; None unless it is square and microscopic."""
    try:
        width, height = (float(str(side).replace(",", ".")) for side in (x, y or x))
    except ValueError:
        return None
    is_square = math.isclose(width, height, rel_tol=_SQUARE)
    return (width + height) / 2 if is_square and FINEST_MPP <= width <= COARSEST_MPP else None


def mpp_from_density(x: float, y: float, unit: float = MICRONS_PER_INCH) -> float | None:
    """µm per pixel from the number of pixels in `unit` µm."""
    mpp = plausible_mpp(unit / x, unit / y) if x and y else None
    if mpp is None or mpp > COARSEST_FROM_DENSITY or round(MICRONS_PER_INCH / mpp) in _PRINTER_DPI:
        return None
    return mpp
