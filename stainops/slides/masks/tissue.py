"""Masks that separate tissue from glass, at three degrees of strictness.

`tissue_mask` takes only clearly stained pixels, and is used for fitting. `find_section` takes all that was
cut from the block, however little stain it took, and is used for tiling. `content_mask` takes all that may
not be glass, and decides what is written.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.masks.morphology import (
    block_max,
    block_mean,
    block_share,
    closing,
    dilate,
    enlarge,
    opening,
    padded_closing,
    share_nearby,
    smooth,
)
from stainops.slides.masks.parts import large_parts, parts_overlapping, propagate, small_holes
from stainops.slides.masks.white import SATURATED
from stainops.stains.density import RGB, Floats, Mask
from stainops.stains.formulas import compiler
from stainops.stains.quantiles import median, quantile

_TISSUE_DENSITY = 0.06  # Tissue is at least this dense in some channel, which is 13% darker than glass.
_MEDIAN_STEP = 0.954  # Two samples of Gaussian noise differ by a median of this many SDs.

# The content mask averages pixels into spots, and decides by cells of 2 x 2 spots.
_CONTENT_CELL_MICRONS = 32  # This is also the mask's margin.
_GAP_CELLS = 4  # Gaps of up to twice this are closed, because fat cells are as empty as glass.
_LONE_CELLS = 6  # A speck of up to this many cells is not joined to its neighbours.
_HAZE_CELLS = 40  # More doubtful cells than this in one piece cannot be noise.
_HOLE_CELLS = 4000  # Enclosed holes of up to 4 mm² are filled.
_LIGHTING_CELLS = 3  # Lighting is taken to be even within this radius.
_STAINED_SHARE = 0.1  # A spot with more tissue pixels is content, even if its mean hides such pale nuclei.

# Content differs from glass by at least this many 8-bit levels. Noisy glass raises the thresholds.
_SPECK_DARKER, _SPECK_PINKER = 6.0, 5.0  # A spot that passes either is surely content,
_FILM_PINKER = 3.5  # and so is a cell whose mean passes this.
_WISP_DARKER, _WISP_PINKER = 2.5, 1.2  # A spot that passes both is content if it adjoins surer content,
_HAZE_PINKER = 1.5  # and so is a cell whose mean passes this.
_GREY_NOISE = 2.0  # Noise in brightness alone gives spots of glass at most this SD.

# The section is decided by cells of its own size.
_SECTION_CELL_MICRONS = 16  # At about this size, the wall of a fat cell still tints the cell that it crosses.
_MAX_SECTION_CELLS = 800**2
_GAP_MICRONS = 100  # Narrower gaps are closed.
_HOLE_MICRONS = 250  # Enclosed holes of up to the square of this are filled.
_LOBULE_MICRONS = 3000  # Holes of up to the square of this are filled if speckled, as the palest fat is.
_FRAGMENT_MICRONS = 150  # A smaller piece must be stained to count.
_NET_SHARE = 0.2  # The walls of fat cross more than this share of its cells. Dust and JPEG's ripples do not.
_JPEG_BLOCK = 16  # Within this many pixels of tissue, compression tints the glass
_JPEG_BLEED = 0.08  # with up to this share of the tissue's pinkness.

# These thresholds of the section are in 8-bit levels. Noise raises the first two.
_TRACE_FILM = 4.5  # An area must be this pink and this dark to count as stained.
_TRACE_WISP = 2  # A single cell needs less, if it stands out from its neighbours.
_PIGMENT_TINT = 40  # Red and blue differ by more than this in pigment.
_EMPTY_DARKER = 12  # The inside of a fat cell is at most this much darker than glass.


def tissue_mask(rgb: RGB, white: ArrayLike) -> Mask:
    """Return a mask of the (..., 3) pixels that are clearly darker than glass, artefacts included."""
    limits = np.ceil(np.full(3, white) * 10**-_TISSUE_DENSITY).astype(np.uint8)
    return _any_below(np.require(rgb.reshape(-1), np.uint8, ["C", "W"]), *limits).reshape(rgb.shape[:-1])


def faint_tissue_mask(rgb: RGB, white: ArrayLike) -> Mask:
    """Return a mask of the areas that are pinker than glass, however pale they are."""
    _, pink = _green_and_pink(rgb, white)
    return opening(smooth(pink) > _FILM_PINKER, 2)


def content_mask(overview: RGB, white: ArrayLike, mpp: float) -> Mask:
    """Return a mask of everything on an overview that may not be bare glass, with a margin.

    Uneven lighting changes brightness slowly and colour hardly at all. So faint content is what is darker
    than its own surroundings, or pinker than the glass.
    """
    side = _spot_side(mpp)
    spots = block_mean(overview, side)
    green, pink = _green_and_pink(spots, white)
    cell_pink = block_mean(pink, 2)

    stained = _stained_cells(tissue_mask(overview, white), side)
    bare = ~stained
    if np.min(white) < SATURATED:  # Glass must not look dark beside brighter padding.
        bare &= ~dilate(block_max(_is_padding(spots), 2), 1)
    lighting = np.where(bare, closing(np.where(bare, block_mean(green, 2), 0), _LIGHTING_CELLS), 255)
    darker = enlarge(lighting, 2, green.shape) - green

    bare &= cell_pink <= _FILM_PINKER  # Otherwise the texture of pale tissue would count as noise.
    glass = enlarge(bare, 2, green.shape)
    pink_noise = _noise_sd(pink, glass)
    cell_noise = min(_noise_sd(cell_pink, bare), pink_noise)
    # Noise varies colour as much as brightness. The texture of fat does not, and must not pass for noise.
    green_noise = min(_noise_sd(green, glass), max(_GREY_NOISE, pink_noise))
    specks = (darker > max(_SPECK_DARKER, 6 * green_noise)) | (pink > max(_SPECK_PINKER, 6 * pink_noise))
    sure = stained | block_max(specks, 2) | (cell_pink > max(_FILM_PINKER, 6 * cell_noise))
    wisps = (darker > max(_WISP_DARKER, 4 * green_noise)) & (pink > max(_WISP_PINKER, 2 * pink_noise))
    doubtful = block_max(wisps, 2) | (cell_pink > max(_HAZE_PINKER, 3 * cell_noise))
    found = propagate(doubtful, sure | large_parts(doubtful, _HAZE_CELLS))
    return enlarge(dilate(_fill_gaps(found), 1), 2 * side, overview.shape)


def within_content(mask: Mask, stained: Mask, mpp: float) -> bool:
    """Return whether `mask` surely lies within the `content_mask` of an overview with this `tissue_mask`."""
    side = _spot_side(mpp)
    cells = dilate(_stained_cells(stained, side), 1)
    return bool(cells.all()) or not (mask & ~enlarge(cells, 2 * side, mask.shape)).any()


def find_section(
    overview: RGB, white: ArrayLike, mpp: float, stained: Mask, foreign: Mask, glass: Mask
) -> tuple[Mask, Mask]:
    """Return masks of the whole section and of its fat, by joining up the faintest traces of stain.

    Args:
        overview: A (y, x, 3) image of the slide, without the tint of its glass.
        white: The (R, G, B) colour of the glass.
        mpp: The overview's micrometres per pixel.
        stained: A mask of the clean, clearly stained tissue.
        foreign: A mask of what hides the slide, such as ink, the coverslip's edge and padding.
        glass: A mask of the open glass, on which nothing counts as a trace.
    """
    side = cell_side(overview, mpp)
    cell = side * mpp
    cells = block_mean(overview, side)
    green, pink = _green_and_pink(cells, white)
    # Pigment is not clean stain, and need not be pink. But dirt and shadows have no colour at all.
    red, _, blue = 255 / np.broadcast_to(white, 3).astype(np.float32)
    pigment = abs(red * cells[..., 0] - blue * cells[..., 2]) > _PIGMENT_TINT
    solid = (block_share(stained, side) > 0.25) | pigment
    covered = block_max(foreign, side)

    darkness = 255 - green
    traces, specks = _stain_traces(darkness, pink, solid, math.ceil(_JPEG_BLOCK / side))
    traces &= ~covered & ~block_max(glass, side)

    radius = max(round(_GAP_MICRONS / 2 / cell), 1)
    whole = padded_closing(large_parts(traces, 2), radius)
    whole |= small_holes(whole | covered, (_HOLE_MICRONS / cell) ** 2)
    whole |= parts_overlapping(small_holes(whole, (_LOBULE_MICRONS / cell) ** 2), specks, share=0.1)

    # A gap that opens to the outside is glass, as between two biopsy cores, unless a net of walls crosses it.
    dense = opening(solid, 1)
    loose = ~dilate(dense, 1)
    wall_share = share_nearby((traces | specks) & loose, radius)
    clear = darkness < _TRACE_FILM + _JPEG_BLEED * dilate(darkness, radius)
    gaps = clear & ~traces & (wall_share <= _NET_SHARE * share_nearby(loose, radius))
    whole &= ~propagate(gaps, opening(~whole & ~covered, radius))
    large = large_parts(opening(whole, 1), (_FRAGMENT_MICRONS / cell) ** 2)
    whole = large | parts_overlapping(whole, solid, share=0.25)

    # Fat is mostly empty, unlike faint tissue, and is crossed by thin walls, unlike a lumen.
    strongest = quantile(darkness[whole], 0.95) if whole.any() else 0
    empty = whole & (darkness < min(_EMPTY_DARKER, strongest / 4))
    fat = whole & (share_nearby(empty, radius) > 0.4) & (wall_share > 0.05)
    fat = dilate(opening(fat, radius), radius // 2) & whole & ~dense
    return enlarge(whole, side, overview.shape), enlarge(fat, side, overview.shape)


def cell_side(overview: RGB, mpp: float) -> int:
    """Return the width in pixels of the cells by which the section is decided."""
    pixels = overview.shape[0] * overview.shape[1]
    return max(round(_SECTION_CELL_MICRONS / mpp), math.ceil(math.sqrt(pixels / _MAX_SECTION_CELLS)))


def _spot_side(mpp: float) -> int:
    """Return a spot's width in pixels. Dust is averaged away in a spot, while a 50 µm fragment fills one."""
    return max(round(_CONTENT_CELL_MICRONS / 2 / mpp), 1)


def _stained_cells(stained: Mask, spot_side: int) -> Mask:
    return block_max(block_share(stained, spot_side) > _STAINED_SHARE, 2)


def _green_and_pink(rgb: RGB, white: ArrayLike) -> tuple[Floats, Floats]:
    """Return an image's green channel and its pinkness, in 8-bit levels scaled so that glass is 255.

    Pinkness is how far green is below the mean of red and blue.
    """
    gains = (255 / np.broadcast_to(white, 3)).astype(np.float32)
    red, green, blue = (rgb[..., channel] * gain for channel, gain in enumerate(gains))
    return green, np.where(_is_padding(rgb), 0, (red + blue) / 2 - green)


def _is_padding(rgb: RGB) -> Mask:
    return np.minimum(np.minimum(rgb[..., 0], rgb[..., 1]), rgb[..., 2]) >= SATURATED


def _noise_sd(plane: Floats, glass: Mask) -> float:
    """Return the standard deviation of the noise in `plane` within the mask `glass`.

    It is estimated from pixels three apart, because JPEG smooths the noise between closer ones.
    """
    rows = slice(None, None, max(plane.size // 100_000, 1))
    plane, glass = plane[rows], glass[rows]
    steps = np.abs(plane[:, 3:] - plane[:, :-3])[glass[:, 3:] & glass[:, :-3]]
    return float(median(steps)) / _MEDIAN_STEP if steps.size else 0.0


def _fill_gaps(cells: Mask) -> Mask:
    """Close the gaps and holes that fat leaves in a mask. Lone specks are kept, but not joined up."""
    solid = padded_closing(large_parts(cells, _LONE_CELLS), _GAP_CELLS)
    return cells | solid | small_holes(solid, _HOLE_CELLS)


def _stain_traces(darkness: Floats, pink: Floats, solid: Mask, reach: int) -> tuple[Mask, Mask]:
    """Return masks of the cells that hold any stain, and of those that are darker than their neighbours.

    `solid` marks the clearly stained cells. JPEG spreads their colour over up to `reach` cells.
    """
    # Both stains are pinker than glass. Shadows, dust and the rims of bubbles are not.
    haze = smooth(pink)
    noise_floor = 3 * _noise_sd(pink, ~solid & (haze < _TRACE_FILM))
    film = (haze > max(_TRACE_FILM, noise_floor)) & (darkness > _TRACE_FILM)
    # JPEG tints whole blocks of glass too, so a fainter trace must also be a speck.
    specks = darkness > opening(darkness, 2) + max(_TRACE_WISP, noise_floor)
    wisps = specks & (pink > max(_TRACE_WISP, noise_floor))
    bleed = _JPEG_BLEED * dilate(pink, reach)
    return solid | ((film | wisps) & (pink > bleed)), specks & (darkness > bleed)


@compiler()
def _any_below(levels: RGB, red: int, green: int, blue: int) -> Mask:
    """Return which of n pixels, given as 3n levels, are below the limit in any channel."""
    below = np.empty(len(levels) // 3, np.bool_)
    for i in range(len(below)):
        below[i] = (levels[3 * i] < red) | (levels[3 * i + 1] < green) | (levels[3 * i + 2] < blue)
    return below
