"""Measurement of the typical colours of a slide's tissue, which the `structures` and `tones` matches use.

Within this module, densities have their channels first, so that arithmetic runs along whole rows.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Floats, Mask, Matrix, Sample, density_table
from stainops.stains.formulas import formula
from stainops.stains.gamut import Gamut, foreignness
from stainops.stains.kernel import compiled
from stainops.stains.matches.structures import MAX_DENSITY
from stainops.stains.quantiles import median, quantile
from stainops.stains.vectors import angle, with_residual

MAX_PIXELS = 50_000
MIN_NUCLEAR_SHARE = 0.04  # With a smaller share of the tissue, a few mitoses could represent all nuclei.
NUCLEAR_THRESHOLD = 0.61  # the fraction of the way from the other tissue's red density to the nuclei's
# Pink begins at this multiple of the nuclei's green-to-red density ratio, which excludes the edges of nuclei.
PAST_NUCLEI = 1.2
PINKEST_SHARE = 0.06  # the share of the pink tissue that is taken as stroma
BLOOD_MARGIN = 0.06  # Blood exceeds the pink tissue's lower quartile of blue-to-green density by this much.
# These blurs are in pixels. JPEG keeps colour at half the resolution of brightness, so only smoothed hues
# agree between a coarse scan and a fine one that was averaged.
HUE_SIGMA, RED_SIGMA = 1, 0.5
FRINGE = 5  # the side in pixels of the square that is left out around a foreign pixel
MAX_OFF_PLANE = 0.05  # the distance from the stain plane, as a share of a pixel's total density
MIN_DEGREES = 4  # Nuclei and stroma must differ by this angle. Real slides have 7 to 25 degrees.
USUAL_STRUCTURES = np.array([[0.22, 0.05], [0.34, 0.21], [0.18, 0.11]])  # of a balanced slide
_ALL_HE = Gamut.around(None)


def measure_tissue(sample: Sample) -> tuple[Matrix, Matrix] | None:
    """Return the (3, 2) typical optical densities of a sample's nuclei and stroma, and its (3, 6) tones.

    Return None if the two have the same hue, as when no nuclei are visible. Pigments are excluded in two
    passes: first by fixed limits, and then by the colours that the first pass found.
    """
    indices = np.flatnonzero(sample.tissue)
    indices = indices[:: len(indices) // MAX_PIXELS + 1].copy()
    levels, table = np.moveaxis(sample.rgb, -1, 0), density_table(sample.white).astype(np.float32)
    colours = levels.astype(np.float32, order="C")
    blurred = _blur(colours.reshape(-1, *colours.shape[2:]), HUE_SIGMA).reshape(colours.shape)
    white = sample.white.astype(np.float32).reshape(3, 1, 1, 1)
    blurred = np.maximum(np.log10(white / np.maximum(blurred, 1)), 1e-3)
    red, green, blue = (densities.take(channel) for densities, channel in zip(table, levels, strict=True))
    totals, red = (red + green + blue).take(indices), _blur(red, RED_SIGMA).take(indices)
    densities = blurred.reshape(3, -1).take(indices, axis=1)

    def stained_within(gamut: Gamut) -> Mask:
        # The fringe of a pigment is as dark as nuclei, but is still inside the gamut.
        return _mask_or_all(~_near_foreign(gamut, blurred, FRINGE // 2).take(indices))

    def measure(stained: Mask) -> tuple[Matrix, NDArray[np.intp], NDArray[np.intp]]:
        threshold = _nuclear_threshold(red[stained])
        nuclear, other = (np.flatnonzero(stained & side) for side in (red >= threshold, red <= threshold))
        nuclei = _bluer_hue(densities.take(nuclear, axis=1)) * max(median(totals[nuclear]), 0.01)
        stroma = _stroma_density(densities.take(other, axis=1), nuclei)
        return np.column_stack([nuclei, stroma]), other, nuclear

    structures, *classes = measure(first := stained_within(_ALL_HE))
    if (first != (second := stained_within(Gamut.around(structures)))).any():
        structures, *classes = measure(second)
    if angle(*structures.T) < MIN_DEGREES:
        return None
    tones = np.hstack([_thirds(densities, totals, pixels) for pixels in classes])
    return structures.astype(np.float64), tones.astype(np.float64)


def assumed_structures(densities: Floats, matrix: Matrix) -> Matrix:
    """Return typical (3, 2) densities of nuclei and stroma, scaled to the strength of (n, 3) `densities`.

    This is the fallback when the two cannot be told apart. Matching with it leaves the hue nearly unchanged.
    """
    usual = np.maximum(matrix @ np.linalg.pinv(matrix) @ USUAL_STRUCTURES, 1e-3)
    amounts = np.linalg.lstsq(usual, densities.T)[0].sum(axis=0)
    return usual * max(np.quantile(amounts, 0.75), 0.05)


def stained_pixels(densities: Floats, structures: Matrix | None) -> Mask:
    """Return a mask of the (n, 3) densities that haematoxylin and eosin could have produced."""
    return _mask_or_all(foreignness(Gamut.around(structures), tuple(densities.T)) < 0.5)


def reliable_sample(sample: Sample, structures: Matrix) -> Sample:
    """Restrict a sample's tissue mask to the pixels that are reliable for fitting stain vectors.

    Pixels are dropped if they are not H&E, are nearly black, or were moved off the stain plane by JPEG.
    """
    densities = sample.density.reshape(-1, 3).T.copy().compress(sample.tissue.ravel(), axis=1)
    distances = abs(with_residual(structures)[:, 2] @ densities)
    near_plane = distances < MAX_OFF_PLANE * densities.sum(axis=0) + 0.01
    reliable = _mask_or_all(densities.max(axis=0) < MAX_DENSITY)
    tissue = sample.tissue.copy()
    tissue[sample.tissue] = _mask_or_all(stained_pixels(densities.T, structures) & near_plane & reliable)
    return replace(sample, tissue=tissue)


def _mask_or_all(mask: Mask) -> Mask:
    """Return `mask`, or select everything if it keeps too few pixels to have told anything apart."""
    return mask if np.count_nonzero(mask) > 0.1 * mask.size else np.ones_like(mask)


def _nuclear_threshold(red: Floats) -> float:
    """Return the red density above which a pixel counts as nuclear. Eosin hardly absorbs red.

    The threshold is iterated until it lies at a fixed fraction between the medians of the two classes.
    """
    red, count = np.sort(red), len(red)
    split, highest = int(0.8 * count), int((1 - MIN_NUCLEAR_SHARE) * (count - 1))
    for _ in range(30):
        threshold = (1 - NUCLEAR_THRESHOLD) * red[split // 2] + NUCLEAR_THRESHOLD * red[(split + count) // 2]
        split, before = min(int(red.searchsorted(threshold)), highest), split
        if split == before:
            break
    return red[split]


def _bluer_hue(nuclei: Floats) -> Floats:
    """Return the median hue of the bluer half of the nuclei, since small ones blend with nearby tissue."""
    blueness = (nuclei[0] - nuclei[2]) / nuclei.sum(axis=0)
    return _median_hue(nuclei.compress(blueness >= median(blueness), axis=1))


def _stroma_density(densities: Floats, nuclei: Floats) -> Floats:
    """Return the (3,) typical density of stroma: the pixels, other than blood, that are pinkest.

    An average over all non-nuclear tissue would depend on which kinds of tissue were sampled.
    """
    redness = densities[0] / densities[1]
    pink = densities.compress(redness <= median(redness), axis=1)
    yellowness = pink[2] / pink[1]
    bloodless = pink.compress(yellowness <= quantile(yellowness, 0.25) + BLOOD_MARGIN, axis=1)
    pinkness = bloodless[1] - PAST_NUCLEI * bloodless[0] * nuclei[1] / nuclei[0]
    stroma = bloodless.compress(pinkness >= quantile(pinkness, 1 - PINKEST_SHARE), axis=1)
    return _median_hue(stroma) * median(stroma.sum(axis=0))


def _thirds(densities: Floats, totals: Floats, pixels: NDArray[np.intp]) -> Matrix:
    """Return the typical densities of the palest, middle and darkest third of some pixels, as (3, 3)."""
    order = pixels[np.argsort(totals[pixels])].repeat(3 if len(pixels) < 3 else 1)
    thirds = np.array_split(order, 3)
    return np.column_stack(
        [_median_hue(densities.take(i, axis=1)) * max(median(totals[i]), 0.01) for i in thirds]
    )


def _median_hue(densities: Floats) -> Floats:
    """Return the median shares of R, G and B in (3, n) densities, scaled to sum to 1."""
    shares = median(densities / densities.sum(axis=0))
    return shares / shares.sum()


def _blur(planes: Floats, sigma: float) -> Floats:
    """Return (n, y, x) float32 planes, each blurred by a Gaussian and mirrored at its border."""
    radius = int(2.5 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return _convolve(np.ascontiguousarray(planes), (weights / weights.sum()).astype(np.float32))


@formula
def _mirrored(index: int, length: int) -> int:
    while not 0 <= index < length:
        index = -1 - index if index < 0 else 2 * length - 1 - index
    return index


@compiled
def _convolve(planes: Floats, weights: Floats) -> Floats:
    """Convolve (n, y, x) planes with symmetric `weights`, along y and then along x."""
    count, height, width = planes.shape
    radius = len(weights) // 2
    result, line = np.zeros_like(planes), np.empty(width + 2 * radius, np.float32)
    middle = line[radius:]
    for plane in range(count):
        for y in range(height):
            line[:] = 0
            for tap in range(len(weights)):
                row, weight = _mirrored(y + tap - radius, height), weights[tap]
                for x in range(width):
                    middle[x] += weight * planes[plane, row, x]
            for x in range(radius):
                line[x] = middle[_mirrored(x - radius, width)]
                middle[width + x] = middle[_mirrored(width + x, width)]
            for tap in range(len(weights)):
                weight = weights[tap]
                for x in range(width):
                    result[plane, y, x] += weight * line[np.uint64(x + tap)]
    return result


@compiled
def _near_foreign(gamut: Gamut, densities: Floats, radius: int) -> Mask:
    """Return a (crop, y, x) mask of the pixels within `radius` of one whose density is outside `gamut`."""
    _, count, height, width = densities.shape
    near, amounts = np.zeros((count, height, width), np.bool_), np.empty(width, np.float32)
    for crop in range(count):
        for y in range(height):
            red, green, blue = densities[0, crop, y], densities[1, crop, y], densities[2, crop, y]
            for x in range(width):
                amounts[x] = foreignness(gamut, (red[x], green[x], blue[x]))
            for x in range(width):
                if amounts[x] >= 0.5:
                    near[crop, max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = (
                        True
                    )
    return near
