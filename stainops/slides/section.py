"""The section: all that was cut from the block, however little stain it took."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.masks import green_and_pink, noise
from stainops.slides.morphology import (
    block_max,
    block_mean,
    block_share,
    bridged,
    dilate,
    enlarge,
    opened,
    share_nearby,
    smooth,
)
from stainops.slides.shapes import holding, holes, larger_than
from stainops.stains.density import RGB, Floats, Mask

# In µm.
CELL = 16  # At about this size, the wall of a fat cell still tints the cell that it crosses.
GAP = 100  # Narrower gaps are closed,
HOLE = 250  # and enclosed holes of up to the square of this are filled.
LOBULE = 3000  # Likewise, if they are speckled, as the palest fat is.
FRAGMENT = 150  # A smaller piece must be stained to count.

MAX_CELLS = 800**2
JPEG_BLOCK = 16  # Within so many pixels, compression lends glass
BLEED = 0.08  # up to this share of the pinkness of tissue.

# In 8-bit levels.
FILM, WISP = 4.5, 2  # The least stain over an area, and in a cell that stands out. Noise raises both.
PIGMENT = 40  # Between red and blue.
EMPTY = 12  # How much darker than glass a cell of fat can be.


class Section(NamedTuple):
    whole: Mask
    fat: Mask


def find_section(overview: RGB, white: ArrayLike, mpp: float, stained: Mask, foreign: Mask) -> Section:
    """From the traces of stain, with the gaps between them filled.

    `stained` is clean tissue, and `foreign` what lies on top of the slide.
    """
    side = max(round(CELL / mpp), math.ceil(math.sqrt(stained.size / MAX_CELLS)))
    cell = side * mpp
    cells = block_mean(overview, side)
    green, pink = green_and_pink(cells, white)
    # Pigment is not clean stain, and need not be pink. But dirt and shadows have no colour at all.
    red, _, blue = 255 / np.broadcast_to(white, 3).astype(np.float32)
    solid = (block_share(stained, side) > 0.25) | (abs(red * cells[..., 0] - blue * cells[..., 2]) > PIGMENT)
    covered = block_max(foreign, side)

    darkness = 255 - green
    traces, specks = _traces(darkness, pink, solid, math.ceil(JPEG_BLOCK / side))
    traces &= ~covered

    whole = bridged(larger_than(traces, 2), round(GAP / 2 / cell))
    whole |= holes(whole | covered, (HOLE / cell) ** 2)
    whole |= holding(holes(whole, (LOBULE / cell) ** 2), specks, share=0.1)
    whole = larger_than(opened(whole, 1), (FRAGMENT / cell) ** 2) | holding(whole, solid, share=0.25)

    # Fat is mostly empty, unlike faint tissue, and is crossed by thin walls, unlike a lumen.
    strongest = np.percentile(darkness[whole], 95) if whole.any() else 0
    empty = whole & (darkness < min(EMPTY, strongest / 4))
    dense = opened(solid, 1)
    walls = (traces | specks) & ~dilate(dense, 1)
    radius = max(round(GAP / 2 / cell), 1)
    fat = opened(whole & (share_nearby(empty, radius) > 0.4) & (share_nearby(walls, radius) > 0.05), radius)
    fat = dilate(fat, radius // 2) & whole & ~dense
    return Section(*(enlarge(mask, side, overview.shape) for mask in (whole, fat)))


def _traces(darkness: Floats, pink: Floats, solid: Mask, reach: int) -> tuple[Mask, Mask]:
    """The cells that hold any stain, and those that are darker than what is next to them."""
    # Both stains are pinker than glass. Shadows, dust and the rims of bubbles are not.
    haze = smooth(pink)
    least = 3 * noise(pink, ~solid & (haze < FILM))
    film = (haze > max(FILM, least)) & (darkness > FILM)
    # JPEG tints whole blocks of glass too, so a fainter trace must also be a speck.
    specks = darkness > opened(darkness, 2) + max(WISP, least)
    wisps = specks & (pink > max(WISP, least))
    ripple = BLEED * dilate(pink, reach)
    return solid | ((film | wisps) & (pink > ripple)), specks & (darkness > ripple)
