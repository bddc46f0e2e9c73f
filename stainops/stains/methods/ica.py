"""Independent components of the least Gaussian wavelet bands. Alsubaie et al., PLoS ONE 12 (2017)."""

from collections.abc import Iterator

import numpy as np

from stainops.stains.density import Estimate, Floats, Sample
from stainops.stains.vectors import RUIFROK, principal_plane

LEVELS, KEPT_BANDS = 3, 4
MIN_COEFFICIENTS = 32
HAAR = np.array([[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


def estimate(sample: Sample) -> Estimate:
    """Two whitened signals are unmixed by a rotation, which is chosen for the greatest kurtosis."""
    bands = sorted(_detail_bands(sample), key=_kurtosis)[-KEPT_BANDS:]
    if not bands:
        return Estimate(RUIFROK, converged=False)
    plane = principal_plane(sample.densities())
    mixed = np.concatenate(bands) @ plane
    variances, axes = np.linalg.eigh(mixed.T @ mixed / len(mixed))
    spreads = np.sqrt(np.maximum(variances, 1e-12))
    # As complex numbers, both components' fourth moments sum to most at the phase of the fourth power.
    turn = np.angle(np.mean((mixed @ axes / spreads @ [1, 1j]) ** 4)) / 4
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    return Estimate(plane @ axes * spreads @ rotation)


def _detail_bands(sample: Sample) -> Iterator[Floats]:
    """(n, 3) Haar coefficients of the density that lie wholly in tissue."""
    density, tissue = sample.density, sample.tissue
    for _ in range(LEVELS):
        height, width = (side // 2 * 2 for side in tissue.shape[1:])
        corners = [np.s_[:, y:height:2, x:width:2] for y, x in np.ndindex(2, 2)]
        blocks, tissue = (
            np.array([density[at] for at in corners]),
            np.all([tissue[at] for at in corners], axis=0),
        )
        density = blocks.mean(axis=0)
        if tissue.sum() >= MIN_COEFFICIENTS:
            yield from np.tensordot(HAAR, blocks[:, tissue], 1)


def _kurtosis(band: Floats) -> float:
    return float(np.mean(band**4) / max(np.mean(band**2) ** 2, 1e-30))
