"""Fixed stain vectors, both as a method and as the fallback for a slide that shows only one stain.

Ruifrok and Johnston, Analytical and Quantitative Cytology and Histology 23 (2001).
"""

import numpy as np

from stainops.stains.density import Estimate, Matrix, Sample
from stainops.stains.vectors import RUIFROK, angle, principal_plane

MAX_PIXELS = 100_000


def estimate(sample: Sample) -> Estimate:
    """Return Ruifrok's textbook vectors, whatever the sample."""
    return Estimate(RUIFROK)


def estimate_one_stain(sample: Sample, usual: Matrix) -> Estimate:
    """Return the (3, 2) `usual` vectors, with the one nearer to the tissue's hue replaced by that hue.

    This is for a slide that shows only one stain, which any other method would split in two.
    """
    hue = principal_plane(sample.densities(MAX_PIXELS))[:, :1]
    return Estimate(np.where(np.arange(2) == angle(usual, hue).argmin(), hue, usual))
