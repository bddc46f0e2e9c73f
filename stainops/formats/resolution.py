"""Which stated pixel sizes to believe."""

import math

from stainops.settings import COARSEST_MPP, FINEST_MPP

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
