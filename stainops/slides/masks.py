"""What is not glass: strictly, for the fit, and generously, for what gets written."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from stainops.slides.grid import block_max, block_mean, closed, connected, dilate, enlarge
from stainops.slides.white import SATURATED
from stainops.stains.density import RGB, Floats, Mask

TISSUE_DENSITY = 0.06  # In any channel: 13% darker than glass.

# The least that counts as content, in 8-bit levels. Noisy glass raises these.
SPECK_DARKER, SPECK_PINKER = 6.0, 5.0  # A pixel, than the glass around it.
HAZE_DARKER, HAZE_PINKER = 2.0, 1.5  # A cell's mean, where it adjoins surer content.
FILM_PINKER = 3.5  # A cell's mean, anywhere.
SPOT_NOISE = 2.0  # The largest SD that glass is believed to have.

CELL_MICRONS = 32  # Content is decided by cells of this size, and has a margin of one.
GAP_CELLS = 4  # Gaps up to twice this are closed: fat cells are as empty as glass.
LONE_CELLS = 6
HOLE_CELLS = 4000  # Enclosed holes up to 4 mm² are filled.
LIGHTING_CELLS = 3  # Lighting is taken to be even within this radius.


def tissue_mask(rgb: RGB, white: ArrayLike) -> Mask:
    """Pixels that are clearly darker than glass, at any resolution. Artefacts are among them."""
    red, green, blue = np.ceil(np.broadcast_to(white, 3) * 10**-TISSUE_DENSITY).astype(np.uint8)
    return (rgb[..., 0] < red) | (rgb[..., 1] < green) | (rgb[..., 2] < blue)


def content_mask(overview: RGB, white: ArrayLike, mpp: float) -> Mask:
    """Everything that is not surely glass, with a margin.

    Uneven lighting changes brightness slowly and colour hardly at all. So faint content is what is darker
    than its own surroundings, or pinker than the glass.
    """
    # Dust is averaged away in spots, while a 50 µm fragment fills one.
    spot = max(round(CELL_MICRONS / 2 / mpp), 1)
    spots = block_mean(overview, spot)
    white = np.broadcast_to(white, 3).astype(np.float32)
    red, green, blue = (spots[..., i] * (255 / white[i]) for i in range(3))
    padding = (spots[..., 0] & spots[..., 1] & spots[..., 2]) >= SATURATED
    pink = np.where(padding, 0, (red + blue) / 2 - green)
    cell_green, cell_pink = block_mean(green, 2), block_mean(pink, 2)

    # Padding is brighter than glass, which must not look dark beside it.
    stained = block_max(tissue_mask(spots, white), 2)
    bare = ~stained & ~dilate(block_max(padding, 2), 1) if white.min() < SATURATED else ~stained
    lighting = np.where(bare, closed(np.where(bare, cell_green, 0), LIGHTING_CELLS), 255)
    darker = enlarge(lighting, 2, green.shape) - green

    glass = enlarge(bare, 2, green.shape)
    specks = (darker > max(SPECK_DARKER, 6 * _noise(green, glass, SPOT_NOISE))) | (
        pink > max(SPECK_PINKER, 6 * _noise(pink, glass, SPOT_NOISE))
    )
    pink_noise = _noise(cell_pink, bare, SPOT_NOISE / 2)
    sure = stained | block_max(specks, 2) | (cell_pink > max(FILM_PINKER, 6 * pink_noise))
    haze = (lighting - cell_green > max(HAZE_DARKER, 5 * _noise(cell_green, bare, SPOT_NOISE / 2))) | (
        cell_pink > max(HAZE_PINKER, 3 * pink_noise)
    )
    cells = dilate(_fill_in(connected(haze, sure)), 1)
    return enlarge(cells, 2 * spot, overview.shape)


def _noise(plane: Floats, glass: Mask, most: float) -> float:
    """The SD of the glass, from differences that are far enough apart to outlast JPEG's smoothing."""
    rows = slice(None, None, max(plane.size // 100_000, 1))
    plane, glass = plane[rows], glass[rows]
    steps = np.abs(plane[:, 3:] - plane[:, :-3])[glass[:, 3:] & glass[:, :-3]]
    # The cap keeps the texture of fat or faint tissue from passing for noise.
    return min(float(np.median(steps)) * 1.05, most) if steps.size else 0.0


def _fill_in(cells: Mask) -> Mask:
    """Close the gaps and holes that fat leaves. Lone specks are kept, but not joined up."""
    parts, _ = ndimage.label(cells, np.ones((3, 3)))
    large = cells & (np.bincount(parts.ravel()) > LONE_CELLS)[parts]
    inner = slice(GAP_CELLS, -GAP_CELLS)
    solid = closed(np.pad(large, GAP_CELLS), GAP_CELLS)[inner, inner]
    holes, _ = ndimage.label(~solid)
    small = np.bincount(holes.ravel()) <= HOLE_CELLS
    small[np.concatenate([holes[0], holes[-1], holes[:, 0], holes[:, -1]])] = False
    return cells | solid | small[holes]
