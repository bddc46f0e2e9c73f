"""Stain vectors by independent component analysis (ICA) of the least Gaussian wavelet bands.

Alsubaie et al., PLoS ONE 12 (2017).
"""

from collections.abc import Iterator

import numpy as np

from stainops.stains.density import Estimate, Floats, Sample
from stainops.stains.vectors import RUIFROK, principal_plane

LEVELS, KEPT_BANDS = 3, 4
MIN_COEFFICIENTS = 32
HAAR = np.array([[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


def estimate(sample: Sample) -> Estimate:
    """Estimate stain vectors by whitening the wavelet bands and rotating them to maximise kurtosis."""
    bands = sorted(_detail_bands(sample), key=_kurtosis)[-KEPT_BANDS:]
    if not bands:
        return Estimate(RUIFROK, converged=False)
    plane = principal_plane(sample.densities())
    mixed = np.concatenate(bands) @ plane
    variances, axes = np.linalg.eigh(mixed.T @ mixed / len(mixed))
    spreads = np.sqrt(np.maximum(variances, 1e-12))
    # With the two signals as one complex number z, a rotation by a quarter of the phase of mean(z⁴)
    # maximises the sum of their fourth moments.
    turn = np.angle(np.mean((mixed @ axes / spreads @ [1, 1j]) ** 4)) / 4
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    return Estimate(plane @ axes * spreads @ rotation)


def _detail_bands(sample: Sample) -> Iterator[Floats]:
    """Yield each Haar detail band of the density, as the (n, 3) coefficients that lie wholly in tissue."""
    density, tissue = sample.density, sample.tissue
    for _ in range(LEVELS):
        height, width = (side // 2 * 2 for side in tissue.shape[1:])
        corners = [np.s_[:, y:height:2, x:width:2] for y, x in np.ndindex(2, 2)]
        blocks = np.array([density[corner] for corner in corners])
        tissue = np.all([tissue[corner] for corner in corners], axis=0)
        density = blocks.mean(axis=0)
        if tissue.sum() >= MIN_COEFFICIENTS:
            yield from np.tensordot(HAAR, blocks[:, tissue], 1)


def _kurtosis(band: Floats) -> float:
    return float(np.mean(band**4) / max(np.mean(band**2) ** 2, 1e-30))
