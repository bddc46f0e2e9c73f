"""Adaptive colour deconvolution. Zheng et al., Computer Methods and Programs in Biomedicine 170 (2019)."""

import math

import numpy as np

from stainops.stains.density import Floats
from stainops.stains.sample import Estimate, Matrix, Sample
from stainops.stains.vectors import RUIFROK, with_residual

MAX_PIXELS = 20_000
MAX_ITERATIONS = 200
PURITY_WEIGHT, BALANCE_WEIGHT, ENERGY_WEIGHT = 0.002, 10, 1
HAEMATOXYLIN_SHARE = 0.6
ENERGY = 0.3


def estimate(sample: Sample) -> Estimate:
    """Search two angles and a weight per stain, from Ruifrok's vectors.

    The residual vector is the normal of the other two: left free, it only rescales the residual.
    """
    from scipy.optimize import minimize  # slow to import

    densities = sample.densities(MAX_PIXELS).T.copy() * math.log(10)
    red, green, blue = RUIFROK
    start = np.concatenate([np.arcsin(blue), np.arctan2(red, green), np.ones(2)])
    limits = [(0, np.pi / 2)] * 4 + [(0.01, None)] * 2
    found = minimize(
        _cost, start, args=(densities,), method="L-BFGS-B", bounds=limits, options={"maxiter": MAX_ITERATIONS}
    )
    return Estimate(_matrix(found.x), int(found.nit), bool(found.success))


def _matrix(parameters: Floats) -> Matrix:
    elevation, azimuth = parameters[:2], parameters[2:4]
    flat = np.cos(elevation)
    return np.array([flat * np.sin(azimuth), flat * np.cos(azimuth), np.sin(elevation)])


def _cost(parameters: Floats, densities: Floats) -> float:
    unmix = np.linalg.pinv(with_residual(_matrix(parameters)))
    haematoxylin, eosin, residual = (np.append(parameters[4:], 1)[:, None] * unmix) @ densities
    mixing = np.mean(2 * haematoxylin * eosin / (haematoxylin**2 + eosin**2 + 1e-8))
    imbalance = (1 - HAEMATOXYLIN_SHARE) * haematoxylin.mean() - HAEMATOXYLIN_SHARE * eosin.mean()
    shortfall = ENERGY - haematoxylin.mean() - eosin.mean()
    return float(
        np.mean(residual**2)
        + PURITY_WEIGHT * mixing
        + BALANCE_WEIGHT * imbalance**2
        + ENERGY_WEIGHT * shortfall**2
    )
