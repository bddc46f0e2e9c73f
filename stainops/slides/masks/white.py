"""The background of a slide: the colour of its bare glass, and any black padding around the scan.

The white level is the colour against which optical densities are measured. It comes from open glass where
there is some, and otherwise from lumina, the empty spaces within tissue.
"""

import numpy as np
from numpy.typing import NDArray

from stainops.slides.masks.morphology import block_mean, dilate, is_rectilinear, opening
from stainops.slides.masks.parts import border_parts
from stainops.stains.density import RGB, Floats, Mask
from stainops.stains.quantiles import median, quantile

_BLOCK = 8  # Open glass is looked for in blocks of this many pixels a side.

# The remaining constants are in 8-bit levels.
SATURATED = 254  # A pixel this bright is the scanner's padding, or glass that overexposes the camera.
_BLACK = 3  # Stray light keeps everything that is scanned brighter than this, even ink.
_DIMMEST_GLASS = 160
_DIM_TISSUE = 120
_DIMMEST_LUMEN = 190
_BRIGHT_LUMEN = 225  # A dimmer lumen may be pale tissue, so it must be more neutral to count.
_MAX_TINT = 40  # This limits the difference between the brightest and the dimmest channel.
_MAX_PINK = 8  # Both stains absorb green most, so a little of either shows as a dip in green.
_NOT_PINK = 2
_MAX_PINK_EXPANSE = 20  # A wide, flat area may be pinker, since eosin can bleed into the mounting medium.
_MAX_RED = 12  # This limits how far red exceeds green in a lumen.
_FLAT, _VERY_FLAT = 3.0, 1.5  # These limit the SD in a block of glass: the second if its colour is unusual.
_CAST_DIMMEST, _CAST_TINT = 120, 75  # These allow for a dim, yellow or blue lamp, which makes nothing pink.


def white_level(rgb: RGB) -> NDArray[np.float64]:
    """Return the (R, G, B) colour of an image's open glass, else of its lumina, else 255 in each channel."""
    halved = block_mean(rgb, 2)  # Sharpening overshoots the glass in single pixels.
    if not len(glass := _open_glass_colours(rgb, halved)):
        glass = _lumen_colours(halved.reshape(-1, 3))
    return median(glass.T).astype(np.float64) if len(glass) else np.full(3, 255.0)


def black_padding(rgb: RGB) -> Mask:
    """Return a mask of the unscanned area that the file fills with black, including its blended rim."""
    padding = rgb[..., 0] <= _BLACK
    if padding.any():
        padding = border_parts(opening(padding & (np.maximum(rgb[..., 1], rgb[..., 2]) <= _BLACK), 2))
    if not padding.any() or not is_rectilinear(padding):
        return np.zeros_like(padding)
    # Padding ends abruptly, on glass or tissue. Ink fades out, and so does the glow of fluorescence.
    blended = dilate(padding, 2)
    beside = rgb[dilate(blended, 1) & ~blended]
    is_abrupt = beside.size and median(beside.mean(axis=-1)) > _DIM_TISSUE
    return blended if is_abrupt else np.zeros_like(padding)


def _open_glass_colours(rgb: RGB, halved: RGB) -> Floats:
    """Return the (n, 3) colours of the blocks that are flat, bright and nearly neutral. There may be none."""
    red, green, blue = (halved[..., channel].astype(np.float32) for channel in range(3))
    # Noise varies colour as much as it varies brightness, and tissue does not.
    texture = _block_variance(green) - 0.75 * _block_variance(red - blue)
    # Each channel is stored by itself, which makes comparisons between channels several times faster.
    colours = block_mean(rgb, _BLOCK).transpose(2, 0, 1).astype(np.float32, order="C").transpose(1, 2, 0)
    scanned = colours.min(axis=-1) < SATURATED
    glass = (texture <= _FLAT**2) & scanned & _could_be_glass(colours, _DIMMEST_GLASS, _MAX_PINK)

    if (~scanned).mean() > 0.01:
        # Pure white is padding if a fair share of the rest is glass too, and not a faint stain on it.
        neutral = (_pinkness(colours) <= _NOT_PINK) & (colours[..., 1] < SATURATED - 4)
        glass &= neutral | (colours.max(axis=-1) < SATURATED - 6)
        if glass.sum() <= 0.03 * scanned.sum():
            return colours[~scanned]
    elif glass.mean() < 0.02:
        pink = _could_be_glass(colours, _DIMMEST_GLASS, _MAX_PINK_EXPANSE)
        cast = _could_be_glass(colours, _CAST_DIMMEST, _MAX_PINK, _CAST_TINT)
        glass = (pink | cast) & (texture <= _VERY_FLAT**2)
        if glass.mean() < 0.2:
            return colours[:0, 0]

    # Nothing is much brighter than glass: what is dimmer is a shadow, a label or pale tissue.
    brightest = quantile(colours[..., 1][scanned], 0.99)
    return colours[glass & (colours[..., 1] >= brightest - 15)]


def _block_variance(halved: Floats) -> Floats:
    """Return the variance within each `_BLOCK` of a plane that is at half resolution."""
    return block_mean(halved**2, _BLOCK // 2) - block_mean(halved, _BLOCK // 2) ** 2


def _lumen_colours(pixels: RGB) -> Floats:
    """Return the (n, 3) colours of the brightest pixels, or no colours if those do not look like glass."""
    top = quantile(pixels[:, 1], 0.9995)
    colours = pixels.compress(pixels[:, 1] >= top - 10, axis=0).astype(np.float32)
    pink = _pinkness(colours)
    colours = colours[pink <= median(pink)]
    typical = median(colours.T)
    pinkest = _MAX_PINK if typical[1] >= _BRIGHT_LUMEN else _NOT_PINK
    neutral = _could_be_glass(typical, _DIMMEST_LUMEN, pinkest) and typical[0] - typical[1] <= _MAX_RED
    cast = _could_be_glass(typical, _CAST_DIMMEST, _NOT_PINK, _CAST_TINT)
    return colours if neutral or cast else colours[:0]


def _could_be_glass(colours: Floats, dimmest: float, pinkest: float, tint: float = _MAX_TINT) -> Mask:
    """Return which of the (..., 3) colours are bright and neutral enough to be glass."""
    low, high = colours.min(axis=-1), colours.max(axis=-1)
    return (low >= dimmest) & (high - low <= tint) & (_pinkness(colours) <= pinkest)


def _pinkness(colours: Floats) -> Floats:
    """Return how far green is below the mean of red and blue, in (..., 3) colours."""
    return (colours[..., 0] + colours[..., 2]) / 2 - colours[..., 1]
