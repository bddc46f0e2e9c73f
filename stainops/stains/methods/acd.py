"""Stain vectors by adaptive colour deconvolution (ACD).

Zheng et al., Computer Methods and Programs in Biomedicine 170 (2019).
"""

import math

import numpy as np

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.vectors import RUIFROK, angle, unit

# The fixed number of steps is part of the method: at the cost's true minimum the two vectors coincide.
STEPS, LEARNING_RATE, START_ACCUMULATOR = 300, 0.05, 0.1
BATCHES, BATCH_PIXELS = 20, 1500
PURITY_WEIGHT, BALANCE_WEIGHT, ENERGY_WEIGHT = 0.002, 10, 1
HAEMATOXYLIN_SHARE, ENERGY = 0.6, 0.3
MIN_AMOUNT = 0.05  # This floor keeps the weight of an absent stain finite.
DAB = unit(np.array([0.27, 0.57, 0.78]))  # the initial value of the third vector
CONVERGED_DEGREES = 0.5  # the most that a vector may move in the last pass over the batches


def estimate(sample: Sample) -> Estimate:
    """Estimate stain vectors by AdaGrad descent on two angles per vector and one weight per stain."""
    densities = sample.densities(BATCHES * BATCH_PIXELS) * math.log(10)
    batches = [densities[start::BATCHES].T.copy() for start in range(min(BATCHES, len(densities)))]
    red, green, blue = np.column_stack([RUIFROK, DAB])
    parameters = np.array([np.arcsin(blue), np.arctan2(red, green), _balanced_weights(densities)])
    accumulated = np.full_like(parameters, START_ACCUMULATOR)
    for step in range(STEPS):
        if step % BATCHES == 0:
            before = _matrix(parameters)[:, :2]
        gradient = _gradient(parameters, batches[step % len(batches)])
        accumulated += gradient**2
        parameters -= LEARNING_RATE * gradient / np.sqrt(accumulated)
    matrix = _matrix(parameters)[:, :2]
    return Estimate(matrix, STEPS, bool(angle(matrix, before).max() < CONVERGED_DEGREES))


def _balanced_weights(densities: Floats) -> Floats:
    """Return initial stain weights that already satisfy the balance and energy terms of the cost.

    The paper starts the weights at 1. The first steps then rotate the vectors to do the weights' work, and
    nuclei come out cyan.
    """
    amounts = np.maximum(np.linalg.pinv(RUIFROK) @ densities.mean(axis=0), MIN_AMOUNT)
    return np.append(ENERGY * np.array([HAEMATOXYLIN_SHARE, 1 - HAEMATOXYLIN_SHARE]) / amounts, 1)


def _matrix(parameters: Floats) -> Matrix:
    """Return the (3, 3) unit vectors that the elevations and azimuths in `parameters` describe."""
    elevation, azimuth, _ = parameters
    flat = np.cos(elevation)
    return np.array([flat * np.sin(azimuth), flat * np.cos(azimuth), np.sin(elevation)])


def _gradient(parameters: Floats, densities: Floats) -> Floats:
    """Return the (3, 3) gradient of ACD's cost with respect to the elevations, azimuths and weights.

    The cost is mean(d²) + purity mean(2he / (h² + e²)) + balance imbalance² + energy excess², where h, e and
    d are the weighted concentrations of haematoxylin, eosin and the third vector. A variable `by_x` holds the
    derivative with respect to x.
    """
    elevation, azimuth, weights = parameters
    matrix = _matrix(parameters)
    unmix = np.linalg.pinv(matrix)
    amounts = unmix @ densities
    h, e, d = weights[:, None] * amounts
    mixing = 2 * PURITY_WEIGHT * (e**2 - h**2) / (h**2 + e**2 + 1e-6) ** 2
    imbalance = 2 * BALANCE_WEIGHT * ((1 - HAEMATOXYLIN_SHARE) * h.mean() - HAEMATOXYLIN_SHARE * e.mean())
    excess = 2 * ENERGY_WEIGHT * (h.mean() + e.mean() - ENERGY)
    by_h = mixing * e + (1 - HAEMATOXYLIN_SHARE) * imbalance + excess
    by_e = -mixing * h - HAEMATOXYLIN_SHARE * imbalance + excess
    pull = np.array([by_h, by_e, 2 * d]) @ amounts.T / len(h)

    by_red, by_green, by_blue = -unmix.T @ (weights[:, None] * pull)
    by_flat = by_red * np.sin(azimuth) + by_green * np.cos(azimuth)
    by_elevation = by_blue * np.cos(elevation) - by_flat * np.sin(elevation)
    by_azimuth = by_red * matrix[1] - by_green * matrix[0]
    return np.array([by_elevation, by_azimuth, pull.diagonal() * [1, 1, 0]])
