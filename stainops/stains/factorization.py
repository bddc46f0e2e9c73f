"""Non-negative factorisation into two stains, which NMF and Vahadane's method share."""

import numpy as np

from stainops.stains.density import Floats
from stainops.stains.sample import Estimate, Matrix
from stainops.stains.vectors import RUIFROK, angle, unit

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
