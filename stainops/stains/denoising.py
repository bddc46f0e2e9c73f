"""Posterior mean concentrations under SG's prior, for stain vectors that are already known.

The fit's own α, the one behind the authors' results, is so small that its concentrations are all but the
pseudo-inverse's. With the vectors fixed they cannot collapse, so here α is as the paper prints it, shared
among the four filters. The noise is measured across the stains' plane, where there is nothing else.
"""

import numpy as np
from numpy.typing import NDArray

from stainops.stains.sample import Matrix, Sample
from stainops.stains.sg import MIN_NOISE, SOLVE_STEPS, SOLVE_TOLERANCE
from stainops.stains.stencils import SPECTRA, STEPS, Pairs, inner
from stainops.stains.vectors import with_residual

ITERATIONS = 10


def denoise(sample: Sample, matrix: Matrix, p: float = 1) -> NDArray[np.float32]:
    """(patch, y, x, 2) concentrations. `p` is the penalty's exponent, and 0 for log."""
    densities = sample.density.reshape(-1, 3).T * sample.tissue.ravel()
    *amounts, residual = (np.linalg.inv(with_residual(matrix)) @ densities).astype(np.float32)
    noise = max(inner(residual, residual) / np.count_nonzero(sample.tissue), MIN_NOISE)  # 1 / β
    targets = (matrix.T @ densities).astype(np.float32)
    overlap = np.float32(matrix[:, 0] @ matrix[:, 1])
    pairs = Pairs.within(sample.tissue)
    variances = np.full((2, len(STEPS)), noise)  # τ_v
    for _ in range(ITERATIONS):
        for stain, other in ((0, 1), (1, 0)):
            inverse_sizes = pairs.weights(amounts[stain], variances[stain], 0, p=1)  # 1 / u
            powers = np.power(inverse_sizes, -p, out=np.zeros_like(inverse_sizes), where=pairs.valid)
            sparsity = pairs.counts / np.maximum(powers.sum(axis=1), 1e-6) / len(STEPS)  # α
            weights = (noise * sparsity[:, None]).astype(np.float32) * inverse_sizes ** (2 - p)  # αη / β
            target = targets[stain] - overlap * amounts[other]
            pairs.solve(amounts[stain], target, weights, SOLVE_TOLERANCE, SOLVE_STEPS)
            spectrum = 1 + (weights.sum(axis=1) / pairs.counts) @ SPECTRA
            variances[stain] = noise * np.mean(SPECTRA / spectrum, axis=1)
    return np.stack(amounts, axis=-1).reshape(*sample.tissue.shape, 2)
