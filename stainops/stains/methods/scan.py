"""Stain vectors by SCAN: the median colours of nuclei and of stroma.

Salvi, Michielli and Molinari, Computer Methods and Programs in Biomedicine 193 (2020) 105506. The paper's
last step, a floor of 0 on concentrations, is `StainProfile.floor`.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import ndimage
from scipy.special import xlogy

from stainops.stains.density import Estimate, Floats, Mask, Matrix, Sample
from stainops.stains.methods import macenko
from stainops.stains.quantiles import median, quantile
from stainops.stains.vectors import RUIFROK, angle, unit

GABOR_ANGLES, GABOR_WAVELENGTH, GABOR_SIGMA, GABOR_ASPECT = 8, 10, 1, 1.2
WHITE_SHARE = 0.9
WIENER_WINDOW = (1, 5, 5)
THRESHOLDS = 128
MIN_CLASS_SHARE = 0.01
CONVERGED_DENSITY = 0.10
MAX_ROUNDS = 10
_BINS = 1024  # Two-means clusters a histogram, and not the pixels themselves.

# These control the extrapolation in `_pure_stains`, which is not in the paper.
BEYOND_NUCLEI = 0.2  # a fraction of the distance in hue from stroma to nuclei
TOWARD_EOSIN = 0.12  # a fraction of the distance in hue from stroma to Ruifrok's eosin
BLUEST_SHARE = 0.05  # Haematoxylin goes no further than the hue of this bluest share of the nuclei.


def estimate(sample: Sample) -> Estimate:
    """Estimate stain vectors as in the paper, then extrapolate from its nuclei and stroma to pure stains."""
    stained = stained_mask(sample)
    rough = median_colours(sample, stained)
    nuclei, stroma = (_densities(sample, mask) for mask in segment(sample, stained, rough.matrix))
    return replace(rough, matrix=_pure_stains(nuclei, stroma))


def median_colours(sample: Sample, stained: Mask) -> Estimate:
    """Return the paper's estimate, by alternately segmenting nuclei and stroma and taking their medians."""
    densities = _densities(sample, stained)
    stride = len(densities) // macenko.MAX_PIXELS + 1
    vectors = macenko.extreme_directions(densities[::stride].astype(np.float64))
    for rounds in range(1, MAX_ROUNDS + 1):
        before = vectors
        classes = segment(sample, stained, unit(vectors))
        # Density falls monotonically with intensity, so this is the density of the median colour.
        vectors = np.column_stack([median(_densities(sample, mask).T) for mask in classes]).astype(float)
        if np.linalg.norm(vectors - before, axis=0).max() < CONVERGED_DENSITY:
            return Estimate(unit(vectors), rounds)
    return Estimate(unit(vectors), MAX_ROUNDS, converged=False)


def stained_mask(sample: Sample) -> Mask:
    """Return the sample's (crop, y, x) tissue mask without the pixels that Gabor filters class as white."""
    grey = sample.rgb @ np.array([0.299, 0.587, 0.114], np.float32)
    response = ndimage.correlate(grey, _gabor_sum()[None])
    stained = sample.tissue & (response <= WHITE_SHARE * response.max())
    # With no glass in view, or on a faded slide, the filters take most tissue for white, so they are ignored.
    return stained if stained.sum() > sample.tissue.sum() / 4 else sample.tissue


def segment(sample: Sample, stained: Mask, matrix: Matrix) -> tuple[Mask, Mask]:
    """Return (crop, y, x) masks of the nuclei and the stroma among the `stained` pixels. Neither is empty."""
    haematoxylin, eosin = (sample.density @ row for row in np.linalg.pinv(matrix).astype(np.float32))
    low, high = haematoxylin[stained].min(), haematoxylin[stained].max()
    smooth = _wiener_filter(np.clip((haematoxylin - low) * (255 / max(high - low, 1e-6)), 0, 255))
    pinkness = eosin - haematoxylin
    return (
        _select_above(smooth, _nuclear_threshold(smooth[stained]), stained),
        _select_above(pinkness, _two_means(np.maximum(pinkness[stained], 0)), stained),
    )


def _densities(sample: Sample, mask: Mask) -> Floats:
    """Return the (n, 3) densities within a mask, several times faster than indexing with it."""
    return sample.density.reshape(-1, 3).compress(mask.ravel(), axis=0)


@cache
def _gabor_sum() -> Floats:
    """Return the sum of the Gabor kernels at all angles. Filtering is linear, so it replaces all eight."""
    y, x = np.mgrid[-3:4, -3:4][..., None]
    angles = np.arange(GABOR_ANGLES) * np.pi / GABOR_ANGLES
    along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    envelope = np.exp(-(along**2 + (GABOR_ASPECT * across) ** 2) / (2 * GABOR_SIGMA**2))
    return (envelope * np.cos(2 * np.pi * along / GABOR_WAVELENGTH)).sum(axis=-1)


def _wiener_filter(images: Floats) -> Floats:
    """Denoise each crop with a Wiener filter. SciPy's would darken borders, which matters in small crops."""
    mean = ndimage.uniform_filter(images, WIENER_WINDOW)
    variance = ndimage.uniform_filter(images**2, WIENER_WINDOW) - mean**2
    noise = max(variance.mean(), 1e-6)
    return mean + (1 - noise / np.maximum(variance, noise)) * (images - mean)


def _nuclear_threshold(values: Floats) -> float:
    """Return the threshold from 0 to 255 that minimises the paper's energy, omitting its constant terms."""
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
    """Return the boundary between two k-means clusters of `values`, initialised at the extremes."""
    width = max(float(values.max()), 1e-6) / _BINS
    counts = np.bincount(np.minimum((values / width).astype(np.intp), _BINS - 1), minlength=_BINS)
    centres = (np.arange(_BINS) + 0.5) * width
    upper = centres > (values.min() + values.max()) / 2
    while counts[upper].any() and counts[~upper].any():
        boundary = sum(centres[side] @ counts[side] / counts[side].sum() for side in (upper, ~upper)) / 2
        if np.array_equal(centres > boundary, upper):
            return float(boundary)
        upper = centres > boundary
    return float(values.max())


def _select_above(score: Floats, threshold: float, within: Mask) -> Mask:
    """Return a mask of the pixels that reach `threshold`, lowering it if too few do for a stable median."""
    mask = within & (score >= threshold)
    if mask.sum() < MIN_CLASS_SHARE * within.sum():
        return within & (score >= quantile(score[within], 1 - MIN_CLASS_SHARE))
    return mask


def _pure_stains(nuclei: Floats, stroma: Floats) -> Matrix:
    """Return (3, 2) stain vectors, extrapolated from the (n, 3) densities of nuclei and of stroma.

    Nuclei take up some eosin, and stroma some haematoxylin, so the pure stains lie a little beyond both.
    """
    hues = np.column_stack([_median_hue(nuclei), _median_hue(stroma)])
    purple, pink = hues.T
    blueness = (purple - pink) @ unit(nuclei.T)
    bluest = _median_hue(nuclei[blueness >= quantile(blueness, 1 - BLUEST_SHARE)])
    # Nuclei that are all of one hue hold no eosin to take out.
    haematoxylin = min(
        purple + BEYOND_NUCLEI * (purple - pink), bluest, key=lambda hue: float(angle(hue, pink))
    )
    # The stroma's hue depends on what tissue is in view, so it is pulled toward a fixed vector.
    textbook = unit(hues @ np.linalg.pinv(hues) @ RUIFROK[:, 1])
    return unit(np.column_stack([haematoxylin, pink + TOWARD_EOSIN * (textbook - pink)]))


def _median_hue(densities: Floats) -> Floats:
    """Return the weighted median direction of (n, 3) densities.

    Noise or a wrong white level rotates a faint pixel more than a dense one, so each pixel is weighted by its
    squared density.
    """
    channels = densities.T.copy()
    weights = (channels**2).astype(np.float64).sum(axis=0) + 1e-12
    medians = []
    for shares in unit(channels):
        order = shares.astype(np.float32).argsort()
        below = weights[order].cumsum()
        medians.append(shares[order[below.searchsorted(below[-1] / 2)]])
    return unit(np.array(medians))
