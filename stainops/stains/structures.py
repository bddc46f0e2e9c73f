"""The typical optical densities of a slide's nuclei and of its stroma."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from stainops.stains.density import LEGIBLE, Floats, Mask
from stainops.stains.gamut import Gamut, foreignness
from stainops.stains.sample import Matrix, Sample
from stainops.stains.vectors import angle, with_residual

MAX_PIXELS = 50_000
MIN_NUCLEI = 0.04  # of the tissue, or a few mitoses would stand for all nuclei
NUCLEAR = 0.61  # of the way from the other tissue's red density to the nuclei's
PAST_NUCLEI = 1.2  # times their green over red density, so that the edges of nuclei do not count as pink
PINKEST = 0.06  # of the pink tissue
BLOOD_MARGIN = 0.06  # in blue over green density, beyond the least yellow quarter of the pink tissue
# In pixels. JPEG keeps colour at half the resolution of brightness, so only smoothed hues are the same
# in a coarse scan and in a fine one that was averaged.
HUE_SIGMA, RED_SIGMA = 1, 0.5
FRINGE = 5  # the side of the square that is left out around a foreign pixel
MAX_OFF_PLANE = 0.05  # of a pixel's total density
MIN_DEGREES = 4  # between nuclei and stroma; real slides have 7 to 25
USUAL = np.array([[0.22, 0.05], [0.34, 0.21], [0.18, 0.11]])  # nuclei and stroma of a balanced slide


def estimate(sample: Sample) -> Matrix | None:
    """(3, 2), or None if the two have one hue, as where there are no nuclei to be seen.

    Pigments are left out by fixed limits at first, and then by the slide's own colours.
    """
    chosen = np.flatnonzero(sample.tissue)
    chosen = chosen[:: len(chosen) // MAX_PIXELS + 1]
    red = _smoothed(sample.density[..., 0], RED_SIGMA).ravel()[chosen]
    totals = sample.density.reshape(-1, 3)[chosen].sum(axis=1)
    colours = _smoothed(sample.rgb.astype(np.float32), HUE_SIGMA)
    blurred = np.maximum(np.log10(sample.white.astype(np.float32) / np.maximum(colours, 1)), 1e-3)
    densities = blurred.reshape(-1, 3)[chosen]

    def within(gamut: Gamut) -> Matrix:
        # The fringe of a pigment is as dark as nuclei, and not yet out of the gamut.
        foreign = foreignness(gamut, tuple(np.moveaxis(blurred, -1, 0)))
        stained = _enough(ndimage.maximum_filter(foreign, FRINGE, axes=(1, 2)).ravel()[chosen] < 0.5)
        threshold = _nuclear_threshold(red[stained])
        nuclear = stained & (red >= threshold)
        nuclei = _bluer_hue(densities[nuclear]) * max(np.median(totals[nuclear]), 0.01)
        return np.column_stack([nuclei, _stroma(densities[stained & (red <= threshold)], nuclei)])

    found = within(Gamut.around(within(Gamut.around(None))))
    return found if angle(*found.T) >= MIN_DEGREES else None


def assumed(densities: Floats, matrix: Matrix) -> Matrix:
    """For tissue of (n, 3) densities whose structures cannot be told apart: the usual ones, at its strength.

    Matching these leaves its hue much as it is.
    """
    usual = np.maximum(matrix @ np.linalg.pinv(matrix) @ USUAL, 1e-3)
    amounts = np.linalg.lstsq(usual, densities.T)[0].sum(axis=0)
    return usual * max(np.quantile(amounts, 0.75), 0.05)


def stained(densities: Floats, structures: Matrix | None) -> Mask:
    """Which of (n, 3) densities the two stains can have given."""
    return _enough(foreignness(Gamut.around(structures), tuple(densities.T)) < 0.5)


def trusted(sample: Sample, structures: Matrix) -> Sample:
    """The pixels to fit stain vectors to: not foreign, not clipped, and not discoloured by JPEG."""
    densities, tissue = sample.density[sample.tissue], sample.tissue.copy()
    near = abs(densities @ with_residual(structures)[:, 2]) < MAX_OFF_PLANE * densities.sum(axis=1) + 0.01
    legible = _enough(densities.max(axis=1) < LEGIBLE)
    tissue[sample.tissue] = _enough(stained(densities, structures) & near & legible)
    return replace(sample, tissue=tissue)


def _enough(mask: Mask) -> Mask:
    """A test that nearly all tissue fails has told nothing apart."""
    return mask if mask.mean() > 0.1 else np.ones_like(mask)


def _smoothed(patches: Floats, sigma: float) -> Floats:
    return ndimage.gaussian_filter(patches, sigma, axes=(1, 2), truncate=2.5)


def _nuclear_threshold(red: Floats) -> float:
    """Eosin hardly absorbs red. The threshold settles between the medians of the two sides of itself."""
    red, count = np.sort(red), len(red)
    split, highest = int(0.8 * count), int((1 - MIN_NUCLEI) * (count - 1))
    for _ in range(30):
        threshold = (1 - NUCLEAR) * red[split // 2] + NUCLEAR * red[(split + count) // 2]
        split = min(int(np.searchsorted(red, threshold)), highest)
    return red[split]


def _bluer_hue(nuclei: Floats) -> Floats:
    """Of the bluer half, since small nuclei are blended with what lies around them."""
    blueness = (nuclei[:, 0] - nuclei[:, 2]) / nuclei.sum(axis=1)
    return _hue(nuclei[blueness >= np.median(blueness)])


def _stroma(densities: Floats, nuclei: Floats) -> Floats:
    """What has most eosin beyond the nuclei's. The bulk of the tissue would follow what is in view."""
    red, green, blue = densities.T
    pink = red / green <= np.median(red / green)
    bloodless = pink & (blue / green <= np.quantile((blue / green)[pink], 0.25) + BLOOD_MARGIN)
    pinkness = (green - PAST_NUCLEI * red * nuclei[1] / nuclei[0])[bloodless]
    stroma = densities[bloodless][pinkness >= np.quantile(pinkness, 1 - PINKEST)]
    return _hue(stroma) * np.median(stroma.sum(axis=1))


def _hue(densities: Floats) -> Floats:
    shares = np.median(densities / densities.sum(axis=1, keepdims=True), axis=0)
    return shares / shares.sum()
