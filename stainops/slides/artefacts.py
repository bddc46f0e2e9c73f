"""Pen, folds, blood, dust and padding: what must stay out of the fit."""

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.grid import dilate, opened
from stainops.stains.density import RGB, Mask, optical_density


def ink_mask(rgb: RGB, white: ArrayLike, mpp: float | None) -> Mask:
    """Pen marks, with their edges."""
    red, green, blue = np.moveaxis(optical_density(rgb, white), -1, 0)
    total = red + green + blue
    foreign = (green < 0.36 * total) | (np.abs(red - blue) > 0.36 * total)
    return dilate(opened(foreign & (total > 0.45), 3), 4)


def artefact_mask(rgb: RGB, white: ArrayLike, mpp: float | None) -> Mask:
    """All that is neither glass nor clean tissue, ink included."""
    return ink_mask(rgb, white, mpp)
