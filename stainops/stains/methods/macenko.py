"""Extreme angles in the principal plane. Macenko et al., ISBI 2009."""

import numpy as np

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.vectors import ordered, principal_plane

MAX_PIXELS = 100_000
MIN_DENSITY = 0.15  # the hue of anything fainter is mostly noise
EXTREME_PERCENTILES = (1, 99)


def estimate(sample: Sample) -> Estimate:
    return Estimate(extremes(sample.densities(MAX_PIXELS)))


def extremes(densities: Floats) -> Matrix:
    """The two nearly outermost directions of (n, 3) densities."""
    strength = np.linalg.norm(densities, axis=1)
    stained = densities[strength >= min(MIN_DENSITY, np.median(strength))]
    plane = principal_plane(stained)
    along, across = (stained @ plane).T
    angles = np.percentile(np.arctan2(across, along), EXTREME_PERCENTILES)
    return ordered(plane @ np.array([np.cos(angles), np.sin(angles)]))
