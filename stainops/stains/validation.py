"""What a stain matrix must be before any pixel is mapped through it."""

import numpy as np

from stainops.errors import RejectedError
from stainops.stains.sample import Matrix
from stainops.stains.vectors import RUIFROK, angle, ordered

STAIN_NAMES = ("haematoxylin", "eosin", "residual")
MIN_SEPARATION_DEGREES = 5  # unmixing multiplies noise by 1 / sin of this
MAX_STRAY_DEGREES = 40  # from the textbook vector
MIN_COMPONENT = -0.15  # no stain gives off light, but scanners' colour corrections overshoot a little


def validated(matrix: Matrix) -> Matrix:
    """Two columns of any sign, length and order as unit haematoxylin and eosin, or `RejectedError`."""
    if not np.isfinite(matrix).all() or not matrix.any(axis=0).all():
        raise RejectedError("a stain vector is zero or not finite")
    matrix = ordered(matrix)
    if (separation := angle(*matrix.T)) < MIN_SEPARATION_DEGREES:
        raise RejectedError(f"the two stain vectors are only {separation:.1f}° apart")
    for name, vector, stray in zip(STAIN_NAMES, matrix.T, angle(matrix, RUIFROK), strict=False):
        if stray > MAX_STRAY_DEGREES or vector.min() < MIN_COMPONENT:
            raise RejectedError(f"({', '.join(f'{part:.2f}' for part in vector)}) is no colour of {name}")
    return matrix
