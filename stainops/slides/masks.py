"""What is not glass: strictly, for the fit, and generously, for what gets written."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from stainops.slides.grid import block_max, block_mean, closed, connected, dilate, enlarge
from stainops.stains.density import RGB, Floats, Mask

TISSUE_DENSITY = 0.06  # In any channel: 13% darker than glass.

# The least that counts as content, in 8-bit levels. Noisy glass raises these.
SPECK_DARKER, SPECK_PINKER = 6.0, 5.0  # A pixel, than the glass around it.
HAZE_DARKER, HAZE_PINKER = 2.0, 1.5  # A cell's mean, where it adjoins surer content.
FILM_PINKER = 3.5  # A cell's mean, anywhere.

CELL_MICRONS = 64  # Content is decided by cells of this size, and has a margin of one.
GAP_CELLS = 3  # Gaps up to twice this are closed: fat cells are as empty as glass.
HOLE_CELLS = 1000  # Enclosed holes up to 4 mm² are filled.
LIGHTING_CELLS = 4  # Lighting is taken to be even within this radius.


def tissue_mask(rgb: RGB, white: ArrayLike) -> Mask:
    """Pixels that are clearly darker than glass, at any resolution. Artefacts are among them."""
    red, green, blue = np.ceil(np.broadcast_to(white, 3) * 10**-TISSUE_DENSITY).astype(np.uint8)
    return (rgb[..., 0] < red) | (rgb[..., 1] < green) | (rgb[..., 2] < blue)


def content_mask(overview: RGB, white: ArrayLike, mpp: float) -> Mask:
    """Everything that is not surely glass, with a margin.

    Uneven lighting changes brightness slowly and colour hardly at all. So faint content is what is darker
    than its own surroundings, or pinker than the glass.
    """
    side = max(round(CELL_MICRONS / mpp), 2)
    white = np.broadcast_to(white, 3).astype(np.float32)
    # Padding is brighter than glass, which must not look dark beside it.
    padding = (overview[..., 0] & overview[..., 1] & overview[..., 2]) >= 254
    red, green, blue = (
        np.where(padding, np.float32(255), overview[..., i] * (255 / white[i])) for i in range(3)
    )
    pink = (red + blue) / 2 - green
    cell_green, cell_pink = block_mean(green, side), block_mean(pink, side)

    stained = tissue_mask(block_mean(overview, side), white)
    bare = ~stained & ~block_max(padding, side) if white.min() < 254 else ~stained
    lighting = closed(np.where(bare, cell_green, 0), LIGHTING_CELLS)
    lighting = np.where(bare, lighting, 255)
    darker = enlarge(lighting, side, green.shape) - green

    glass = enlarge(bare, side, green.shape)
    specks = (darker > max(SPECK_DARKER, 6 * _noise(green, glass))) | (
        pink > max(SPECK_PINKER, 6 * _noise(pink, glass))
    )
    pink_noise = _noise(cell_pink, bare)
    sure = stained | block_max(specks, side) | (cell_pink > max(FILM_PINKER, 6 * pink_noise))
    haze = (lighting - cell_green > max(HAZE_DARKER, 5 * _noise(cell_green, bare))) | (
        cell_pink > max(HAZE_PINKER, 3 * pink_noise)
    )
    cells = _fill_holes(closed(connected(haze, sure), GAP_CELLS))
    return enlarge(dilate(cells, 1), side, green.shape)


def _noise(plane: Floats, glass: Mask) -> float:
    """The SD of the glass, from differences that are far enough apart to outlast JPEG's smoothing."""
    rows = slice(None, None, max(plane.size // 100_000, 1))
    plane, glass = plane[rows], glass[rows]
    steps = np.abs(plane[:, 3:] - plane[:, :-3])[glass[:, 3:] & glass[:, :-3]]
    return float(np.median(steps)) * 1.05 if steps.size else 0.0


def _fill_holes(cells: Mask) -> Mask:
    holes, _ = ndimage.label(~cells)
    small = np.bincount(holes.ravel()) <= HOLE_CELLS
    small[np.concatenate([holes[0], holes[-1], holes[:, 0], holes[:, -1]])] = False
    return cells | small[holes]
