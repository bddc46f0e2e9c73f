"""SCAN: stain vectors as the median colours of nuclei and of stroma.

Salvi, Michielli and Molinari, Computer Methods and Programs in Biomedicine 193 (2020) 105506.
Its last step, the floor on concentrations, is `StainProfile.floor`.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import ndimage
from scipy.special import xlogy

from stainops.stains.density import Estimate, Floats, Mask, Matrix, Sample
from stainops.stains.methods import macenko
from stainops.stains.vectors import RUIFROK, angle, unit

GABOR_ANGLES, GABOR_WAVELENGTH, GABOR_SIGMA, GABOR_ASPECT = 8, 10, 1, 1.2
WHITE_SHARE = 0.9
WIENER_WINDOW = (1, 5, 5)
THRESHOLDS = 128
MIN_CLASS_SHARE = 0.01
SETTLED_DENSITY = 0.10
MAX_ROUNDS = 10

# Not in the paper. Each is a share of the way from one hue to another.
BEYOND_NUCLEI = 0.2  # from stroma to nuclei
TOWARD_EOSIN = 0.12  # from stroma to Ruifrok's eosin
BLUEST_SHARE = 0.05  # of the nuclei


def estimate(sample: Sample) -> Estimate:
    """The paper's rounds, and then a purer reading of the nuclei and the stroma that they end with."""
    stained = stained_mask(sample)
    rough = medians(sample, stained)
    nuclei, stroma = (sample.density[mask] for mask in structures(sample, stained, rough.matrix))
    return replace(rough, matrix=_pure_stains(nuclei, stroma))


def medians(sample: Sample, stained: Mask) -> Estimate:
    """The vectors as the paper defines them."""
    densities = sample.density[stained]
    vectors = macenko.extremes(densities[:: len(densities) // macenko.MAX_PIXELS + 1].astype(np.float64))
    for done in range(1, MAX_ROUNDS + 1):
        before = vectors
        classes = structures(sample, stained, unit(vectors))
        # Density falls monotonically with intensity, so this is the density of the median colour.
        vectors = np.column_stack([np.median(sample.density[mask], axis=0) for mask in classes]).astype(float)
        if np.linalg.norm(vectors - before, axis=0).max() < SETTLED_DENSITY:
            return Estimate(unit(vectors), done)
    return Estimate(unit(vectors), MAX_ROUNDS, converged=False)


def stained_mask(sample: Sample) -> Mask:
    """The sample's tissue, less what the Gabor filters call white."""
    grey = sample.rgb @ np.array([0.299, 0.587, 0.114], np.float32)
    response = ndimage.correlate(grey, _gabor_sum()[None])
    stained = sample.tissue & (response <= WHITE_SHARE * response.max())
    # With no glass in sight, or on a faded slide, the brightest tissue is all there is.
    return stained if stained.sum() > sample.tissue.sum() / 4 else sample.tissue


def structures(sample: Sample, stained: Mask, matrix: Matrix) -> tuple[Mask, Mask]:
    """The nuclei and the stroma among the `stained` pixels. Neither is empty."""
    haematoxylin, eosin = (sample.density @ row for row in np.linalg.pinv(matrix).astype(np.float32))
    low, high = haematoxylin[stained].min(), haematoxylin[stained].max()
    smooth = _wiener(np.clip((haematoxylin - low) * (255 / max(high - low, 1e-6)), 0, 255))
    pinkness = eosin - haematoxylin
    return (
        _above(smooth, _nuclear_threshold(smooth[stained]), stained),
        _above(pinkness, _two_means(np.maximum(pinkness[stained], 0)), stained),
    )


@cache
def _gabor_sum() -> Floats:
    """Filtering is linear, so one summed kernel does the work of eight."""
    y, x = np.mgrid[-3:4, -3:4][..., None]
    angles = np.arange(GABOR_ANGLES) * np.pi / GABOR_ANGLES
    along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    envelope = np.exp(-(along**2 + (GABOR_ASPECT * across) ** 2) / (2 * GABOR_SIGMA**2))
    return (envelope * np.cos(2 * np.pi * along / GABOR_WAVELENGTH)).sum(axis=-1)


def _wiener(images: Floats) -> Floats:
    """Unlike SciPy's, this filter does not darken borders, which small patches have much of."""
    mean = ndimage.uniform_filter(images, WIENER_WINDOW)
    variance = ndimage.uniform_filter(images**2, WIENER_WINDOW) - mean**2
    noise = max(variance.mean(), 1e-6)
    return mean + (1 - noise / np.maximum(variance, noise)) * (images - mean)


def _nuclear_threshold(values: Floats) -> float:
    """The threshold from 0 to 255 with the least energy. Terms that do not depend on it are left out."""
    width = 256 / THRESHOLDS
    bins = (values / width).astype(np.intp)
    below = np.array([np.bincount(bins, values**power, THRESHOLDS).cumsum() for power in range(3)])
    energy = np.zeros(THRESHOLDS)
    for count, total, squares in (below, below[:, -1:] - below):
        size = np.maximum(count, 1)
        variance = np.maximum(squares / size - (total / size) ** 2, 0)
        energy += (count / len(values)) ** 2 * xlogy(variance, variance)
    return float(energy.argmin() + 1) * width


def _two_means(values: Floats) -> float:
    """The boundary between two clusters that start at the extremes."""
    counts, edges = np.histogram(values, 1024, (0, max(values.max(), 1e-6)))
    centres = (edges[:-1] + edges[1:]) / 2
    upper = centres > (values.min() + values.max()) / 2
    while counts[upper].any() and counts[~upper].any():
        boundary = sum(np.average(centres[side], weights=counts[side]) for side in (upper, ~upper)) / 2
        if np.array_equal(centres > boundary, upper):
            return float(boundary)
        upper = centres > boundary
    return float(values.max())


def _above(score: Floats, threshold: float, within: Mask) -> Mask:
    """The pixels that reach the threshold, lowered if need be until they are enough for a median."""
    mask = within & (score >= threshold)
    if mask.sum() < MIN_CLASS_SHARE * within.sum():
        return within & (score >= np.quantile(score[within], 1 - MIN_CLASS_SHARE))
    return mask


def _pure_stains(nuclei: Floats, stroma: Floats) -> Matrix:
    """Nuclei take up some eosin, and stroma some haematoxylin, so the stains lie a little beyond both."""
    hues = np.column_stack([_median_hue(nuclei), _median_hue(stroma)])
    purple, pink = hues.T
    blueness = (purple - pink) @ unit(nuclei.T)
    bluest = _median_hue(nuclei[blueness >= np.quantile(blueness, 1 - BLUEST_SHARE)])
    # Nuclei that are all of one hue hold no eosin to take out.
    haematoxylin = min(
        purple + BEYOND_NUCLEI * (purple - pink), bluest, key=lambda hue: float(angle(hue, pink))
    )
    # The stroma's hue depends on what tissue is in view, and a fixed point steadies it.
    textbook = unit(hues @ np.linalg.pinv(hues) @ RUIFROK[:, 1])
    return unit(np.column_stack([haematoxylin, pink + TOWARD_EOSIN * (textbook - pink)]))


def _median_hue(densities: Floats) -> Floats:
    """The median direction of (n, 3) densities.

    Noise, or a wrong white level, turns a pixel by an angle that falls with its density. So each counts
    by its density squared.
    """
    weights = np.sum(densities**2, axis=1, dtype=np.float64) + 1e-12
    return unit(np.quantile(unit(densities.T), 0.5, axis=1, weights=weights, method="inverted_cdf"))
