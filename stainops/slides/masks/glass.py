"""Open glass, and what lies on it without being tissue: tints, halos, shading, print and dirt.

Tissue has structure, or at least an edge, whereas a tint fades smoothly into bare glass. So open glass is
whatever can be reached from bare glass without crossing an edge, and its colour is the local background.
`clear_glass` takes that background away, so that the masks of tissue need only one white level.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from stainops.slides.masks.morphology import block_mean, dilate, enlarge, erode, opening, smooth
from stainops.slides.masks.parts import Parts, parts_overlapping
from stainops.slides.masks.tissue import cell_side
from stainops.stains.density import RGB, Floats, Mask, optical_density
from stainops.stains.quantiles import quantile

# These are in 8-bit levels of green, scaled so that bare glass is 255.
_BARE = 4  # Bare glass is at most this much darker than the white level.
_DEEPEST_TINT = 64  # Anything darker is not glass, however smooth it is.
_EDGE = 6  # Across three cells, a tint changes by less than this.
_GRAIN = 0.4  # Open glass is at most this much rougher than its noise explains.

_BARE_CELLS = 4  # Bare glass is smooth within at least this radius, which the inside of a fat cell is not.
_REACH_CELLS = 7  # The background is averaged within this radius, and so reaches the tissue's edge.

# Debris is small, compact, pale and greyish. Darker dirt is already an artefact, by its colour.
_DEBRIS_MICRONS = 200  # Its area is under the square of this. Visium's printed dots are 100 µm wide.
_COMPACT = 0.25  # More than this share of it is not on its rim.
_VISIBLE, _PALE = 0.03, 0.4  # Its green optical density is between these.
_DULL, _DULLER = 0.4, 0.6  # Its saturation is under the first, and under the second times the tissue's.


def clear_glass(overview: RGB, white: ArrayLike, mpp: float, artefacts: Mask) -> tuple[RGB, Mask]:
    """Return a (y, x, 3) overview without its tint and debris, and a mask of the open glass.

    `artefacts` masks the pen, blood and the like, which do not show the colour of the slide's tissue.
    """
    white = np.broadcast_to(white, 3).astype(np.float32)
    side = cell_side(overview, mpp)
    glass = _open_glass(overview[..., 1] * (255 / white[1]), side)
    if not glass.any():  # A patch that is tissue from edge to edge has neither tint nor debris.
        return overview, np.zeros(overview.shape[:2], bool)
    cleared = _without_tint(overview, white, glass, side)
    cleared.reshape(-1, 3)[np.flatnonzero(_debris(cleared, white, mpp, artefacts))] = np.rint(white)
    return cleared, enlarge(glass, side, overview.shape)


def _without_tint(overview: RGB, white: Floats, glass: Mask, side: int) -> RGB:
    """Add back the light that the cells of open `glass` absorb, there and just beside them."""
    # Padding is brighter than glass, and is not a tint.
    absorbed = np.maximum(white - block_mean(overview, side), 0) * glass[..., None]
    size = 2 * _REACH_CELLS + 1
    weight = np.maximum(ndimage.uniform_filter(glass.astype(np.float32), size), 1 / size**2)
    tint = np.rint(ndimage.uniform_filter(absorbed, (size, size, 1)) / weight[..., None]).astype(np.uint8)
    return overview + np.minimum(enlarge(tint, side, overview.shape), 255 - overview)


def _open_glass(green: Floats, side: int) -> Mask:
    """Return a mask of the cells, of `side` pixels, that are smooth all the way from bare glass."""
    cells = block_mean(green, side)
    bare = cells > 255 - _BARE
    if not (wide := erode(bare, _BARE_CELLS)).any():
        return wide
    # The walls of the palest fat are too faint to be edges, but they make it rougher than glass.
    roughness = smooth(block_mean(abs(green - smooth(green)), side))
    noise = quantile(roughness[bare][::7], 0.25)
    even = (dilate(cells, 1) - erode(cells, 1) < _EDGE + 2 * noise) & (roughness < _GRAIN + 1.5 * noise)
    even = opening(even & (cells > 255 - _DEEPEST_TINT), 1)  # This stops leaks through a gap in an edge.
    return parts_overlapping(even, erode(even & bare, _BARE_CELLS), share=0)


def _debris(rgb: RGB, white: Floats, mpp: float, artefacts: Mask) -> Mask:
    """Return a mask of the small, separate dots that are pale, and much greyer than the slide's tissue."""
    dark = rgb[..., 1] < int(white[1] * 10**-_VISIBLE)
    cores = erode(dark, 1)  # JPEG takes the colour out of anything thinner, such as the walls of fat.
    parts = Parts(dark)
    areas, core_areas = parts.areas, parts.areas_in(cores)
    small = areas < (_DEBRIS_MICRONS / mpp) ** 2
    in_small = parts.paint(small)
    tissue = np.flatnonzero(cores & ~in_small & ~artefacts)
    if not tissue.size:
        return np.zeros_like(dark)
    sample = rgb.reshape(-1, 3).take(tissue[:: tissue.size // 2000 + 1], axis=0)
    vivid = float(quantile(_saturation(optical_density(sample, white)), 0.9))

    pixels = np.flatnonzero(cores & in_small)
    density = optical_density(rgb.reshape(-1, 3).take(pixels, axis=0), white)
    numbers = parts.paint(np.arange(parts.count) * small).take(pixels)
    totals = np.stack([np.bincount(numbers, channel, parts.count) for channel in density.T], axis=-1).astype(
        float
    )
    pale = totals[:, 1] < _PALE * core_areas
    dull = (
        small & (core_areas > _COMPACT * areas) & pale & (_saturation(totals) < min(_DULL, _DULLER * vivid))
    )
    debris = parts.paint(dull)
    return debris | dilate(debris, 2) & ~dark


def _saturation(density: Floats) -> Floats:
    """Return how far (n, 3) densities are from grey, which is 0, towards a colour that spares a channel."""
    channels = density.T.copy()
    return np.ptp(channels, axis=0) / np.maximum(channels.max(axis=0), 1e-6)
