"""Sparse non-negative matrix factorisation. Vahadane et al., IEEE Trans. Medical Imaging 35 (2016)."""

import math

from stainops.stains.factorization import MAX_PIXELS, factorize
from stainops.stains.sample import Estimate, Sample

SPARSITY = 0.1 / math.log(10)  # the usual 0.1 is for natural logarithms


def estimate(sample: Sample) -> Estimate:
    return factorize(sample.densities(MAX_PIXELS), SPARSITY)
