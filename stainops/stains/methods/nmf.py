"""Stain vectors by non-negative matrix factorisation (NMF), with or without a sparsity penalty.

Plain NMF: Rabinovich et al., NIPS 16 (2004).
Sparse NMF: Vahadane et al., IEEE Trans. Medical Imaging 35 (2016).
"""

import math

import numpy as np

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.vectors import RUIFROK, angle, unit

VAHADANE_SPARSITY = 0.1 / math.log(10)  # The usual 0.1 is for densities in natural logarithms.
MAX_PIXELS = 20_000
MAX_ITERATIONS = 300
CONVERGED_DEGREES = 0.005


def estimate(sample: Sample, sparsity: float = 0) -> Estimate:
    """Estimate the stain matrix M by factorising the sample's densities Y, updating C and M alternately.

    The cost is |Y - MC|² / 2 + sparsity |C|₁, over concentrations C >= 0 and unit columns M >= 0.
    """
    densities = sample.densities(MAX_PIXELS)
    matrix = RUIFROK
    for iteration in range(1, MAX_ITERATIONS + 1):
        amounts = _best_non_negative(matrix.T @ matrix, matrix.T @ densities.T - sparsity)
        gram, correlation = amounts @ amounts.T, densities.T @ amounts.T
        before, matrix = matrix, matrix.copy()
        for stain, other in ((0, 1), (1, 0)):
            column = np.maximum(correlation[:, stain] - gram[stain, other] * matrix[:, other], 0)
            if column.any():  # A stain that no pixel uses keeps its vector.
                matrix[:, stain] = unit(column)
        if angle(matrix, before).max() < CONVERGED_DEGREES:
            return Estimate(matrix, iteration)
    return Estimate(matrix, MAX_ITERATIONS, converged=False)


def _best_non_negative(gram: Matrix, target: Floats) -> Floats:
    """Return the (2, n) concentrations c >= 0 that minimise cᵀ gram c / 2 - targetᵀ c for each pixel.

    With two unit stain vectors, the solution has a closed form.
    """
    unconstrained = np.linalg.pinv(gram) @ target
    first_wins = target[0] >= target[1]
    single_stain = np.maximum(target, 0) * np.array([first_wins, ~first_wins])
    return np.where((unconstrained >= 0).all(axis=0), unconstrained, single_stain)
