"""Open glass, and what lies on it without being tissue: tints, halos, shading, print and dirt.

Tissue has structure, or at least an edge, whereas a tint fades smoothly into bare glass. So open glass is
whatever can be reached from bare glass without crossing an edge, and its colour is the local background.
`clear_glass` divides that background out, so that the masks of tissue need only one white level.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from stainops.slides.masks.morphology import (
    block_mean,
    dilate,
    enlarge,
    erode,
    opening,
    parts_overlapping,
    smooth,
)
from stainops.slides.masks.tissue import cell_side, tissue_mask
from stainops.stains.density import RGB, Floats, Mask, optical_density

# These are in 8-bit levels of green, scaled so that bare glass is 255.
_BARE = 4  # Bare glass is at most this much darker than the white level.
_DEEPEST_TINT = 64  # Anything darker is not glass, however smooth it is.
_EDGE = 6  # Across three cells, a tint changes by less than this.
_GRAIN = 0.4  # Open glass is at most this much rougher than its noise explains.

_BARE_CELLS = 4  # Bare glass is smooth within at least this radius, which the inside of a fat cell is not.
_REACH_CELLS = 4  # The background is averaged within this radius, and so reaches the tissue's edge.

_DEBRIS_MICRONS = 200  # Print and dirt are smaller than the square of this. Visium's printed dots are half as wide.
_DULL = 0.33  # Their densities in the three channels differ by under this share of the greatest,
_DULLER = 0.65  # and by under this share of what those of the slide's tissue do.


def clear_glass(overview: RGB, white: ArrayLike, mpp: float, artefacts: Mask) -> RGB:
    """Return a copy of a (y, x, 3) overview in which the open glass, and any debris on it, is `white`.

    `artefacts` masks the pen, blood and the like, which do not show the colour of the slide's tissue.
    """
    white = np.broadcast_to(white, 3).astype(np.float32)
    cleared = _without_tint(overview, white, cell_side(overview, mpp))
    cleared[_debris(cleared, white, mpp, artefacts)] = np.rint(white)
    return cleared


def _without_tint(overview: RGB, white: Floats, side: int) -> RGB:
    """Divide the colour of the open glass out of an overview, on that glass and just beside it."""
    cleared = overview.copy()
    glass = _open_glass(overview[..., 1] * (255 / white[1]), side)
    if not glass.any():
        return cleared
    cells = block_mean(overview, side)
    size = 2 * _REACH_CELLS + 1
    weight = ndimage.uniform_filter(glass.astype(np.float32), size)
    near = dilate(glass, _REACH_CELLS)
    for channel, level in enumerate(white):
        # Padding is brighter than glass, and is not a tint.
        total = ndimage.uniform_filter(np.minimum(cells[..., channel], level) * glass, size)
        gain = np.divide(level * weight, total, out=np.ones_like(total), where=near & (total > 0))
        lifted = overview[..., channel] * enlarge(gain, side, overview.shape) + 0.5
        cleared[..., channel] = np.minimum(lifted, 255)
    return cleared


def _open_glass(green: Floats, side: int) -> Mask:
    """Return a mask of the cells, of `side` pixels, that are smooth all the way from bare glass."""
    cells = block_mean(green, side)
    bare = cells > 255 - _BARE
    if not bare.any():
        return bare
    # The walls of the palest fat are too faint to be edges, but they make it rougher than glass.
    roughness = smooth(block_mean(abs(green - smooth(green)), side))
    noise = np.percentile(roughness[bare][::7], 25)
    even = (dilate(cells, 1) - erode(cells, 1) < _EDGE + 2 * noise) & (roughness < _GRAIN + 1.5 * noise)
    even = opening(even & (cells > 255 - _DEEPEST_TINT), 1)  # This stops leaks through a gap in an edge.
    return parts_overlapping(even, erode(even & bare, _BARE_CELLS), share=0)


def _debris(rgb: RGB, white: Floats, mpp: float, artefacts: Mask) -> Mask:
    """Return a mask of the small, separate objects that are much greyer than the slide's tissue."""
    dark = tissue_mask(rgb, white)
    cores = erode(dark, 1)  # JPEG takes the colour out of anything thinner, such as the walls of fat.
    tissue = np.flatnonzero(cores & ~artefacts)
    if not tissue.size:
        return np.zeros_like(dark)
    sample = rgb.reshape(-1, 3)[tissue[:: tissue.size // 2000 + 1]]
    vivid = np.percentile(_saturation(optical_density(sample, white)), 90)

    parts, count = ndimage.label(dark)
    cores &= (np.bincount(parts[dark]) < (_DEBRIS_MICRONS / mpp) ** 2)[parts]
    density = optical_density(rgb[cores], white)
    totals = np.stack([np.bincount(parts[cores], channel, count + 1) for channel in density.T], axis=-1)
    dull = totals.any(axis=-1) & (_saturation(totals) < min(_DULL, _DULLER * vivid))
    debris = dull[parts]
    return debris | dilate(debris, 2) & ~dark


def _saturation(density: Floats) -> Floats:
    """Return how far (n, 3) densities are from grey, which is 0, towards a colour that spares a channel."""
    return np.ptp(density, axis=-1) / np.maximum(density.max(axis=-1), 1e-6)
