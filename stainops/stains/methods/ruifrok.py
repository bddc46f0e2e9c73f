"""Fixed vectors. Ruifrok and Johnston, Analytical and Quantitative Cytology and Histology 23 (2001).

Vectors for a slide that shows only one stain. Any method would split that stain in two.
"""

import numpy as np

from stainops.stains.density import Estimate, Matrix, Sample
from stainops.stains.vectors import RUIFROK, angle, principal_plane


def estimate(sample: Sample) -> Estimate:
    """The same vectors, whatever the sample."""
    return Estimate(RUIFROK)


MAX_PIXELS = 100_000


def estimate_one_stain(sample: Sample, usual: Matrix) -> Estimate:
    """The `usual` vectors, with the tissue's own hue in place of the one that it is nearer to."""
    hue = principal_plane(sample.densities(MAX_PIXELS))[:, :1]
    return Estimate(np.where(np.arange(2) == angle(usual, hue).argmin(), hue, usual))
