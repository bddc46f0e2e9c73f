"""Fixed vectors. Ruifrok and Johnston, Analytical and Quantitative Cytology and Histology 23 (2001)."""

from stainops.stains.sample import Estimate, Sample
from stainops.stains.vectors import RUIFROK


def estimate(sample: Sample) -> Estimate:
    """The same vectors, whatever the sample."""
    return Estimate(RUIFROK)
