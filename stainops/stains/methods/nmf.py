"""Non-negative matrix factorisation. Rabinovich et al., NIPS 16 (2004).

Sparse non-negative matrix factorisation. Vahadane et al., IEEE Trans. Medical Imaging 35 (2016).

Non-negative factorisation into two stains, which NMF and Vahadane's method share.
"""

import math

import numpy as np

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.vectors import RUIFROK, angle, unit


def estimate_nmf(sample: Sample) -> Estimate:
    return factorize(sample.densities(MAX_PIXELS), sparsity=0)


SPARSITY = 0.1 / math.log(10)  # the usual 0.1 is for natural logarithms


def estimate_vahadane(sample: Sample) -> Estimate:
    return factorize(sample.densities(MAX_PIXELS), SPARSITY)


MAX_PIXELS = 20_000
MAX_ITERATIONS = 300
SETTLED_DEGREES = 0.005


def factorize(densities: Floats, sparsity: float) -> Estimate:
    """Minimise |Y - MC|² / 2 + sparsity |C|₁ over C >= 0 and unit columns M >= 0, by turns."""
    matrix = RUIFROK
    for iteration in range(1, MAX_ITERATIONS + 1):
        amounts = _best_non_negative(matrix.T @ matrix, matrix.T @ densities.T - sparsity)
        gram, pull = amounts @ amounts.T, densities.T @ amounts.T
        before, matrix = matrix, matrix.copy()
        for stain, other in ((0, 1), (1, 0)):
            column = np.maximum(pull[:, stain] - gram[stain, other] * matrix[:, other], 0)
            if column.any():  # a stain that no pixel uses stays where it is
                matrix[:, stain] = unit(column)
        if angle(matrix, before).max() < SETTLED_DEGREES:
            return Estimate(matrix, iteration)
    return Estimate(matrix, MAX_ITERATIONS, converged=False)


def _best_non_negative(gram: Matrix, target: Floats) -> Floats:
    """(2, n) minimisers of cᵀ gram c / 2 - targetᵀ c over c >= 0. Two unit columns allow a closed form."""
    free = np.linalg.pinv(gram) @ target
    first_wins = target[0] >= target[1]
    alone = np.maximum(target, 0) * np.array([first_wins, ~first_wins])
    return np.where((free >= 0).all(axis=0), free, alone)
