"""The width of a slide's nuclei in pixels, against which its stated scale is checked.

Nuclei are the darkest round things in H&E, and are about as wide in one tissue as in another. `nucleus_width`
filters a few crops for dark, round blobs of each width, and returns the median width, weighted by response.
It needs neither a threshold nor the slide's scale. The filter is the scale-normalised determinant of the
Hessian (Lindeberg, "Feature detection with automatic scale selection", 1998).
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from stainops.stains.density import Floats, Mask, Sample

_MAX_MPP = 3.0  # Larger pixels cannot show nuclei, and glands or follicles would be measured in their place.
_PIXELS = 6 * 256**2
_OCTAVES = 4  # These reach blobs of 45 pixels.
_MIN_SIDE = 12  # A smaller plane is nearly all border.
_WIDTH_PER_SIGMA = math.sqrt(8)  # A disc responds most to a Gaussian whose sigma is its width over this.
_MIN_RISE = 1.5  # Resolved nuclei outweigh the finest blobs by this factor.
_MIN_RESPONSE = 0.02  # A disc responds so if it is about 0.05 denser than its surroundings.
_MIN_NUCLEI = 5
_STRAY_LIGHT = 8  # Adding these levels keeps the noise of nearly black pixels out of the densities.


def nucleus_width(sample: Sample, mpp: float | None = None) -> float | None:
    """Return the typical width of a nucleus in a sample's pixels, or None if they are too few or unresolved.

    The width is taken across a nucleus, and not along it. The stated `mpp` only rules out overviews.
    """
    if (mpp or 0) > _MAX_MPP or min(sample.tissue.shape[1:]) < _MIN_SIDE:
        return None
    sample = _few_crops(sample)
    # Haematoxylin absorbs red, while eosin and blood hardly do.
    density = -np.log10(sample.rgb[..., 0] + np.float32(_STRAY_LIGHT))
    widths, responses = zip(*_blob_responses(density, sample.tissue), strict=True)
    # The fourth power lets dark nuclei outweigh faint texture. The root of the width favours a whole nucleus
    # over the clumps of chromatin within it.
    weights = np.array([np.square(np.square(blobs)).mean() for blobs in responses]) * np.sqrt(widths)
    if weights.max() <= max(_MIN_RISE * weights[0], weights[-1]):  # The peak is outside the widths tried.
        return None
    shares = (weights.cumsum() - weights / 2) / weights.sum()
    median = np.interp(0.5, shares, np.log(widths))
    blobs = responses[np.abs(np.log(widths) - median).argmin()]
    nuclei = (blobs > _MIN_RESPONSE) & (blobs == ndimage.maximum_filter(blobs, 3, axes=(1, 2)))
    return round(math.exp(median), 2) if np.count_nonzero(nuclei) >= _MIN_NUCLEI else None


def _few_crops(sample: Sample) -> Sample:
    """Return crops of about `_PIXELS` in all, taken evenly from the half that have the most tissue."""
    areas = np.array([np.count_nonzero(mask) for mask in sample.tissue])
    count = min(max(_PIXELS // sample.tissue[0].size, 1), len(areas))
    fullest = np.sort(np.argsort(-areas)[: max(len(areas) // 2, count)])
    return sample.subset(fullest[np.linspace(0, len(fullest) - 1, count).astype(np.intp)])


def _blob_responses(density: Floats, tissue: Mask) -> Iterator[tuple[float, Floats]]:
    """Yield widths in pixels, two to an octave, each with the response of the tissue to blobs of that width.

    The arrays have the shape (crop, y, x). They are halved after each octave, and a response has half the
    resolution of its octave.
    """
    density = ndimage.gaussian_filter(density, 1, axes=(1, 2), truncate=3)
    yield _WIDTH_PER_SIGMA, _dark_blobs(density, tissue)
    for octave in range(_OCTAVES):
        if min(density.shape[1:]) < _MIN_SIDE:
            return
        for variance in (2, 4):
            density = ndimage.gaussian_filter(density, math.sqrt(variance / 2), axes=(1, 2), truncate=3)
            yield _WIDTH_PER_SIGMA * math.sqrt(variance) * 2**octave, variance * _dark_blobs(density, tissue)
        density, tissue = density[:, ::2, ::2], tissue[:, ::2, ::2]


def _dark_blobs(density: Floats, tissue: Mask) -> Floats:
    """Return the root of the Hessian's determinant at every other pixel, where the tissue's density peaks.

    Elsewhere it is 0, as it is along an edge or a fibre, which curves in only one direction.
    """
    before, at, after = slice(0, -2, 2), slice(1, -1, 2), slice(2, None, 2)
    twice = 2 * density[:, at, at]
    yy = density[:, before, at] + density[:, after, at] - twice
    xx = density[:, at, before] + density[:, at, after] - twice
    rise_above = density[:, before, after] - density[:, before, before]
    xy = (density[:, after, after] - density[:, after, before] - rise_above) / 4
    return np.sqrt(np.maximum(xx * yy - xy**2, 0)) * ((xx < 0) & tissue[:, at, at])
