"""What is not glass: strictly, for the fit, and generously, for what gets written.

The section: all that was cut from the block, however little stain it took.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.masks.morphology import (
    block_max,
    block_mean,
    block_share,
    bridged,
    closed,
    connected,
    dilate,
    enlarge,
    holding,
    holes,
    larger_than,
    opened,
    share_nearby,
    smooth,
)
from stainops.slides.masks.white import SATURATED
from stainops.stains.density import RGB, Floats, Mask

TISSUE_DENSITY = 0.06  # In any channel: 13% darker than glass.

# The least that counts as content, in 8-bit levels. Noisy glass raises these.
SPECK_DARKER, SPECK_PINKER = 6.0, 5.0  # A spot, than the glass around it.
FILM_PINKER = 3.5  # A cell's mean.
WISP_DARKER, WISP_PINKER = 2.5, 1.2  # A spot that is both, where it adjoins surer content.
HAZE_PINKER = 1.5  # A cell's mean, likewise.
STAINED_SHARE = 0.1  # Of a spot's pixels: pale nuclei, which its mean would hide.
MEDIAN_STEP = 0.954  # Between two samples of Gaussian noise, in SDs.
GREY_NOISE = 2.0  # The largest SD of a spot of glass in brightness alone.

CELL_MICRONS = 32  # Content is decided by cells of 2 x 2 spots, and has a margin of one cell.
GAP_CELLS = 4  # Gaps up to twice this are closed: fat cells are as empty as glass.
LONE_CELLS = 6  # A speck of up to this many is not joined to its neighbours.
HAZE_CELLS = 40  # So many doubtful cells in one piece are no noise.
HOLE_CELLS = 4000  # Enclosed holes up to 4 mm² are filled.
LIGHTING_CELLS = 3  # Lighting is taken to be even within this radius.


def tissue_mask(rgb: RGB, white: ArrayLike) -> Mask:
    """Pixels that are clearly darker than glass, at any resolution. Artefacts are among them."""
    red, green, blue = np.ceil(np.broadcast_to(white, 3) * 10**-TISSUE_DENSITY).astype(np.uint8)
    return (rgb[..., 0] < red) | (rgb[..., 1] < green) | (rgb[..., 2] < blue)


def faint_tissue_mask(rgb: RGB, white: ArrayLike) -> Mask:
    """Areas that are pinker than glass, however pale."""
    _, pink = green_and_pink(rgb, white)
    return opened(smooth(pink) > FILM_PINKER, 2)


def content_mask(overview: RGB, white: ArrayLike, mpp: float) -> Mask:
    """Everything that is not surely glass, with a margin.

    Uneven lighting changes brightness slowly and colour hardly at all. So faint content is what is darker
    than its own surroundings, or pinker than the glass.
    """
    # Dust is averaged away in a spot, while a 50 µm fragment fills one.
    side = max(round(CELL_MICRONS / 2 / mpp), 1)
    spots = block_mean(overview, side)
    green, pink = green_and_pink(spots, white)
    cell_pink = block_mean(pink, 2)

    stained_share = block_share(tissue_mask(overview, white), side)
    stained = block_max(stained_share > STAINED_SHARE, 2)
    bare = ~stained
    if np.min(white) < SATURATED:  # Glass must not look dark beside brighter padding.
        bare &= ~dilate(block_max(_is_padding(spots), 2), 1)
    lighting = np.where(bare, closed(np.where(bare, block_mean(green, 2), 0), LIGHTING_CELLS), 255)
    darker = enlarge(lighting, 2, green.shape) - green

    bare &= cell_pink <= FILM_PINKER  # Or the texture of pale tissue would count as noise.
    glass = enlarge(bare, 2, green.shape)
    pink_noise = noise(pink, glass)
    cell_noise = min(noise(cell_pink, bare), pink_noise)
    # Noise varies colour as much as brightness. The texture of fat does not, and must not pass for noise.
    green_noise = min(noise(green, glass), max(GREY_NOISE, pink_noise))
    specks = (darker > max(SPECK_DARKER, 6 * green_noise)) | (pink > max(SPECK_PINKER, 6 * pink_noise))
    sure = stained | block_max(specks, 2) | (cell_pink > max(FILM_PINKER, 6 * cell_noise))
    wisps = (darker > max(WISP_DARKER, 4 * green_noise)) & (pink > max(WISP_PINKER, 2 * pink_noise))
    doubtful = block_max(wisps, 2) | (cell_pink > max(HAZE_PINKER, 3 * cell_noise))
    found = connected(doubtful, sure | larger_than(doubtful, HAZE_CELLS))
    return enlarge(dilate(_fill_in(found), 1), 2 * side, overview.shape)


def green_and_pink(rgb: RGB, white: ArrayLike) -> tuple[Floats, Floats]:
    """Green, and how far it dips below red and blue, in levels of an image whose glass is pure white."""
    gains = (255 / np.broadcast_to(white, 3)).astype(np.float32)
    red, green, blue = (rgb[..., channel] * gain for channel, gain in enumerate(gains))
    return green, np.where(_is_padding(rgb), 0, (red + blue) / 2 - green)


def _is_padding(rgb: RGB) -> Mask:
    return np.minimum(np.minimum(rgb[..., 0], rgb[..., 1]), rgb[..., 2]) >= SATURATED


def noise(plane: Floats, glass: Mask) -> float:
    """The SD of the glass, from differences that are far enough apart to outlast JPEG's smoothing."""
    rows = slice(None, None, max(plane.size // 100_000, 1))
    plane, glass = plane[rows], glass[rows]
    steps = np.abs(plane[:, 3:] - plane[:, :-3])[glass[:, 3:] & glass[:, :-3]]
    return float(np.median(steps)) / MEDIAN_STEP if steps.size else 0.0


def _fill_in(cells: Mask) -> Mask:
    """Close the gaps and holes that fat leaves. Lone specks are kept, but not joined up."""
    solid = bridged(larger_than(cells, LONE_CELLS), GAP_CELLS)
    return cells | solid | holes(solid, HOLE_CELLS)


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
