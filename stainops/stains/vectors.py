"""The geometry of stain vectors.

What a stain matrix must be before any pixel is mapped through it.
"""

import numpy as np

from stainops.errors import RejectedError
from stainops.stains.density import Floats, Matrix


def unit(matrix: Floats) -> Matrix:
    """Columns scaled to length 1. A zero column stays zero."""
    return matrix / np.maximum(np.linalg.norm(matrix, axis=0), np.float64(1e-30))


RUIFROK = unit(np.array([[0.644211, 0.092789], [0.716556, 0.954111], [0.266844, 0.283111]]))
"""Haematoxylin and eosin, as measured by Ruifrok and Johnston's method on singly stained slides."""


def angle(first: Floats, second: Floats) -> Floats:
    """Degrees between two vectors, or between the matching columns of two matrices."""
    chord = np.linalg.norm(unit(first) - unit(second), axis=0)
    return np.degrees(2 * np.arcsin(np.minimum(chord / 2, 1)))


def ordered(matrix: Floats) -> Matrix:
    """Two columns of any sign, length and order as unit haematoxylin and eosin.

    They are assigned together, since both can be nearer to the same textbook stain.
    """
    columns = unit(matrix * np.where(matrix.sum(axis=0) < 0, -1, 1))
    blueness = (RUIFROK[:, 0] - RUIFROK[:, 1]) @ columns
    return columns[:, np.argsort(-blueness, kind="stable")]


def with_residual(matrix: Matrix) -> Matrix:
    """(3, 3): the two stain vectors and the unit normal of their plane."""
    return np.column_stack([matrix[:, :2], unit(np.cross(matrix[:, 0], matrix[:, 1]))])


def principal_plane(densities: Floats) -> Matrix:
    """(3, 2) orthonormal axes of the plane through zero that fits (n, 3) densities best."""
    axes = np.linalg.eigh(densities.T @ densities).eigenvectors[:, :0:-1]
    return axes * np.where(axes[0] < 0, -1, 1)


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
