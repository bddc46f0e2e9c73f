"""The section: all that was cut from the block, however little stain it took."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.grid import (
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
from stainops.slides.masks import green_and_pink, noise
from stainops.slides.shapes import holding, holes, larger_than
from stainops.stains.density import RGB, Mask

# In µm.
CELL = 16  # At about this size, the wall of a fat cell still tints the cell that it crosses.
GAP = 100  # Narrower gaps are closed,
HOLE = 250  # and enclosed holes of up to the square of this are filled.
LOBULE = 3000  # Likewise, if they are speckled, as the palest fat is.
FRAGMENT = 150  # A smaller piece must be stained to count.

MAX_CELLS = 800**2
BLEED = 0.15  # The share of its pinkness that tissue lends to the glass beside it.

# In 8-bit levels.
FILM, WISP = 4.5, 2  # The least stain over an area, and in a cell that stands out. Noise raises both.
EMPTY = 12  # How much darker than glass a cell of fat can be.


class Section(NamedTuple):
    whole: Mask
    fat: Mask


def find_section(overview: RGB, white: ArrayLike, mpp: float, stained: Mask, foreign: Mask) -> Section:
    """From the traces of stain, with the gaps between them filled. `foreign` is what lies on the slide."""
    side = max(round(CELL / mpp), math.ceil(math.sqrt(stained.size / MAX_CELLS)))
    cell = side * mpp
    green, pink = green_and_pink(block_mean(overview, side), white)
    solid = block_share(stained, side) > 0.25
    covered = block_max(foreign, side)

    # Both stains are pinker than glass. Shadows, dust and the rims of bubbles are not.
    darkness, haze = 255 - green, smooth(pink)
    spread = noise(pink, ~solid & (haze < FILM))
    film = (haze > max(FILM, 3 * spread)) & (darkness > FILM)
    # JPEG tints whole blocks of glass too, so a fainter trace must be darker than what is next to it.
    specks = darkness > opened(darkness, 2) + max(WISP, 3 * spread)
    wisps = specks & (pink > max(WISP, 3 * spread))
    traces = (film | wisps) & (pink > BLEED * dilate(pink, 1))
    traces = (traces | solid) & ~covered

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
