"""Checks on what a file's header claims: the size of the image, and the size of a pixel.

The size limits are far above those of real slides, and are checked before any pixel is read, so that a
damaged header cannot exhaust memory. An implausible pixel size is treated as unknown.
"""

import math

from stainops.errors import UnreadableError

_MAX_SIDE = 1_000_000
_MAX_PIXELS = 200 * 10**9
MAX_TILES = 4_000_000
MAX_IMAGES = 4096
"""The largest number of images in one file."""
MAX_HEADER_BYTES = 128 * 10**6
_MAX_TILE_PIXELS = 120 * 10**6
"""The largest tile. A strip or a plain image counts as one, since it too can only be decoded whole."""
_MAX_TILE_BYTES = 600 * 10**6
"""The most memory that decoding one tile may take, chosen to keep a worker under 1 GiB."""

MICRONS_PER_INCH = 25_400
_COARSEST_FROM_DENSITY = 10.0
"""The largest mpp accepted from dots per inch, which image editors set to that of a screen or printer."""

_PRINTER_DPI = (3000, 3200, 3600, 4000, 4800, 6400, 7200, 9600)
_SQUARE_TOLERANCE = 0.02


def check_dimensions(width: int, height: int) -> None:
    if min(width, height) < 1 or max(width, height) > _MAX_SIDE or width * height > _MAX_PIXELS:
        raise _over_limit(
            f"the header claims {width:,} x {height:,} pixels, and the limit is {_MAX_SIDE:,} a side and "
            f"{_MAX_PIXELS // 10**9} gigapixels"
        )


def check_tile_count(count: int) -> None:
    if count > MAX_TILES:
        raise _over_limit(f"the header claims {count:,} tiles, and the limit is {MAX_TILES:,}")


def check_header(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise _over_limit(f"the header is over the limit of {MAX_HEADER_BYTES // 10**6} MB")


def check_tile(width: int, height: int, memory: int) -> None:
    """Raise if a tile has too many pixels, or if `memory`, the bytes needed to decode it, is too much."""
    if width * height > _MAX_TILE_PIXELS or memory > _MAX_TILE_BYTES:
        raise UnreadableError(
            f"{width:,} x {height:,} pixels would have to be decoded in one piece, and the limit is "
            f"{_MAX_TILE_PIXELS // 10**6} megapixels and {_MAX_TILE_BYTES // 10**6} MB of memory; "
            "save the image as a tiled TIFF"
        )


def plausible_mpp(x: float | str | None, y: float | str | None = None) -> float | None:
    """Return µm per pixel from a header's pixel width `x` and height `y`, which defaults to `x`.

    Return None unless the pixel is square and of a size that a microscope gives.
    """
    # This import loads pydantic, which recognising a file does not need.
    from stainops.settings import COARSEST_MPP, FINEST_MPP

    try:
        width, height = (float(str(side).replace(",", ".")) for side in (x, y or x))
    except ValueError:
        return None
    is_square = math.isclose(width, height, rel_tol=_SQUARE_TOLERANCE)
    return (width + height) / 2 if is_square and FINEST_MPP <= width <= COARSEST_MPP else None


def mpp_from_density(x: float, y: float, unit: float = MICRONS_PER_INCH) -> float | None:
    """Return µm per pixel from the number of pixels per `unit` µm, or None if that is implausible."""
    mpp = plausible_mpp(unit / x, unit / y) if x and y else None
    if mpp is None or mpp > _COARSEST_FROM_DENSITY or round(MICRONS_PER_INCH / mpp) in _PRINTER_DPI:
        return None
    return mpp


def _over_limit(cause: str) -> UnreadableError:
    return UnreadableError(f"{cause}; the file is probably damaged")
