"""Stain vectors as the extreme angles of the densities in their principal plane.

Macenko et al., ISBI 2009.
"""

import numpy as np

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.quantiles import median, quantile
from stainops.stains.vectors import order_stains, principal_plane

MAX_PIXELS = 100_000
MIN_DENSITY = 0.15  # The hue of a fainter pixel is mostly noise.
EXTREME_SHARES = (0.01, 0.99)


def estimate(sample: Sample) -> Estimate:
    return Estimate(extreme_directions(sample.densities(MAX_PIXELS)))


def extreme_directions(densities: Floats) -> Matrix:
    """Return the (3, 2) directions at the 1st and 99th percentile of angle among (n, 3) densities."""
    strength = np.sqrt(np.einsum("nc,nc->n", densities, densities))
    stained = densities.compress(strength >= min(MIN_DENSITY, median(strength)), axis=0)
    plane = principal_plane(stained)
    along, across = (stained @ plane).T
    hues = np.arctan2(across, along)
    angles = [quantile(hues, share) for share in EXTREME_SHARES]
    return order_stains(plane @ np.array([np.cos(angles), np.sin(angles)]))
