"""Non-negative matrix factorisation. Rabinovich et al., NIPS 16 (2004)."""

from stainops.stains.factorization import MAX_PIXELS, factorize
from stainops.stains.sample import Estimate, Sample


def estimate(sample: Sample) -> Estimate:
    return factorize(sample.densities(MAX_PIXELS), sparsity=0)
