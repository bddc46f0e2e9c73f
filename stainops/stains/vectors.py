"""The geometry of stain vectors, and the checks that a stain matrix must pass before it is used."""

import numpy as np

from stainops.errors import RejectedError
from stainops.stains.density import Floats, Matrix

STAIN_NAMES = ("haematoxylin", "eosin", "residual")
MIN_SEPARATION_DEGREES = 5  # Unmixing multiplies noise by 1 / sin of the angle between the stains.
MAX_DEVIATION_DEGREES = 40  # from Ruifrok's vector for the same stain
MIN_COMPONENT = -0.15  # No stain emits light, but scanners' colour corrections overshoot a little.


def unit(matrix: Floats) -> Matrix:
    """Scale a vector, or each column of a matrix, to length 1. A zero column stays zero."""
    return matrix / np.maximum(np.sqrt((matrix * matrix).sum(axis=0)), np.float64(1e-30))


RUIFROK = unit(np.array([[0.644211, 0.092789], [0.716556, 0.954111], [0.266844, 0.283111]]))
"""The textbook (3, 2) stain matrix, measured on singly stained slides by Ruifrok and Johnston's method."""


def cross(first: Floats, second: Floats) -> Floats:
    """Return the cross product of two vectors. NumPy's general one takes twenty times as long."""
    (a, b, c), (x, y, z) = first, second
    return np.array([b * z - c * y, c * x - a * z, a * y - b * x])


def angle(first: Floats, second: Floats) -> Floats:
    """Return the angle in degrees between two vectors, or between matching columns of two matrices."""
    chord = np.linalg.norm(unit(first) - unit(second), axis=0)
    return np.degrees(2 * np.arcsin(np.minimum(chord / 2, 1)))


def order_stains(matrix: Floats) -> Matrix:
    """Return two stain vectors of any sign, length and order as unit columns, haematoxylin first.

    The two are compared with each other, because both can be nearest to the same textbook stain.
    """
    columns = unit(matrix * np.where(matrix.sum(axis=0) < 0, -1, 1))
    blueness = (RUIFROK[:, 0] - RUIFROK[:, 1]) @ columns
    return columns[:, np.argsort(-blueness, kind="stable")]


def with_residual(matrix: Matrix) -> Matrix:
    """Return a (3, 3) matrix of the two stain vectors and the unit normal of their plane."""
    return np.column_stack([matrix[:, :2], unit(cross(matrix[:, 0], matrix[:, 1]))])


def principal_plane(densities: Floats) -> Matrix:
    """Return (3, 2) orthonormal axes of the plane through the origin that best fits (n, 3) densities."""
    axes = np.linalg.eigh(densities.T @ densities).eigenvectors[:, :0:-1]
    return axes * np.where(axes[0] < 0, -1, 1)


def validate_stains(matrix: Matrix) -> Matrix:
    """Return two stain vectors as unit columns, haematoxylin first, after checking that they are plausible.

    Raises:
        RejectedError: A vector is zero, not finite or unlike its stain, or the two are nearly parallel.
    """
    if not np.isfinite(matrix).all() or not matrix.any(axis=0).all():
        raise RejectedError("a stain vector is zero or not finite")
    matrix = order_stains(matrix)
    if (separation := angle(*matrix.T)) < MIN_SEPARATION_DEGREES:
        raise RejectedError(f"the two stain vectors are only {separation:.1f}° apart")
    for name, vector, deviation in zip(STAIN_NAMES, matrix.T, angle(matrix, RUIFROK), strict=False):
        if deviation > MAX_DEVIATION_DEGREES or vector.min() < MIN_COMPONENT:
            raise RejectedError(f"({', '.join(f'{part:.2f}' for part in vector)}) is not a colour of {name}")
    return matrix
