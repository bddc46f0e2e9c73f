"""The white level: the colour of a slide's bare glass."""

import numpy as np
from numpy.typing import NDArray

from stainops.slides.masks.morphology import at_border, block_mean, dilate, is_rectilinear, opened
from stainops.stains.density import RGB, Floats, Mask

# All in 8-bit levels.
SATURATED = 254  # Scanner padding, or glass that overexposes the camera.
DIMMEST_GLASS = 160
DIM_TISSUE = 120
DIMMEST_LUMEN = 190
BRIGHT_LUMEN = 225  # A dimmer one may be pale tissue, so it must be more neutral.
MAX_TINT = 40  # Between the brightest and the dimmest channel.
MAX_PINK = 8  # Both stains absorb green most, so a little of either shows as a dip in green.
NOT_PINK = 2
MAX_PINK_EXPANSE = 20  # Eosin can bleed into the mounting medium.
MAX_RED = 12  # Red over green, in a lumen.
FLAT, VERY_FLAT = 3.0, 1.5  # The SD within a block of open glass, and of glass with an odd colour.
CAST_DIMMEST, CAST_TINT = 120, 75  # Under a dim, yellow or blue lamp, which makes nothing pink.

BLOCK = 8
BLACK = 3  # Stray light keeps all that is scanned brighter, even ink.


def white_level(rgb: RGB) -> NDArray[np.float64]:
    """The (R, G, B) of the glass: of open glass if there is some, else of lumina, else 255."""
    for find in (_open_glass, _lumina):
        if len(glass := find(rgb)):
            return np.median(glass, axis=0).astype(np.float64)
    return np.full(3, 255.0)


def black_padding(rgb: RGB) -> Mask:
    """What the scanner left out and the file fills with black, with the pixels that are blended with it."""
    padding = rgb[..., 0] <= BLACK
    if padding.any():
        padding = at_border(opened(padding & (np.maximum(rgb[..., 1], rgb[..., 2]) <= BLACK), 2))
    if not padding.any() or not is_rectilinear(padding):
        return np.zeros_like(padding)
    # Padding ends at once, on glass or tissue. Ink fades out, and so does the glow of fluorescence.
    blended = dilate(padding, 2)
    beside = rgb[dilate(blended, 1) & ~blended]
    return blended if beside.size and np.median(beside.mean(axis=-1)) > DIM_TISSUE else np.zeros_like(padding)


def _open_glass(rgb: RGB) -> Floats:
    """The colours of the blocks that are flat, bright and nearly neutral."""
    halved = block_mean(rgb, 2).astype(np.float32)
    # Noise varies colour as much as it varies brightness, and tissue does not.
    texture = _variance(halved[..., 1]) - 0.75 * _variance(halved[..., 0] - halved[..., 2])
    colours = block_mean(rgb, BLOCK).astype(np.float32)
    scanned = colours.min(axis=-1) < SATURATED
    glass = (texture <= FLAT**2) & scanned & _could_be_glass(colours, DIMMEST_GLASS, MAX_PINK)

    if (~scanned).mean() > 0.01:
        # Pure white is padding if a fair share of the rest is glass too, and not a faint stain on it.
        neutral = (_pinkness(colours) <= NOT_PINK) & (colours[..., 1] < SATURATED - 4)
        glass &= neutral | (colours.max(axis=-1) < SATURATED - 6)
        if glass.sum() <= 0.03 * scanned.sum():
            return colours[~scanned]
    elif glass.mean() < 0.02:
        pink = _could_be_glass(colours, DIMMEST_GLASS, MAX_PINK_EXPANSE)
        cast = _could_be_glass(colours, CAST_DIMMEST, MAX_PINK, CAST_TINT)
        glass = (pink | cast) & (texture <= VERY_FLAT**2)
        if glass.mean() < 0.2:
            return colours[:0, 0]

    # Nothing is much brighter than glass: what is dimmer is a shadow, a label or pale tissue.
    brightest = np.percentile(colours[scanned, 1], 99)
    return colours[glass & (colours[..., 1] >= brightest - 15)]


def _variance(halved: Floats) -> Floats:
    return block_mean(halved**2, BLOCK // 2) - block_mean(halved, BLOCK // 2) ** 2


def _lumina(rgb: RGB) -> Floats:
    """The brightest pixels, if they are neutral."""
    pixels = block_mean(rgb, 2).reshape(-1, 3)  # Sharpening overshoots the glass in single pixels.
    top = np.percentile(pixels[:, 1], 99.95)
    colours = pixels[pixels[:, 1] >= top - 10].astype(np.float32)
    pink = _pinkness(colours)
    colours = colours[pink <= np.median(pink)]
    typical = np.median(colours, axis=0)
    pinkest = MAX_PINK if typical[1] >= BRIGHT_LUMEN else NOT_PINK
    neutral = _could_be_glass(typical, DIMMEST_LUMEN, pinkest) and typical[0] - typical[1] <= MAX_RED
    cast = _could_be_glass(typical, CAST_DIMMEST, NOT_PINK, CAST_TINT)
    return colours if neutral or cast else colours[:0]


def _could_be_glass(colours: Floats, dimmest: float, pinkest: float, tint: float = MAX_TINT) -> Mask:
    low, high = colours.min(axis=-1), colours.max(axis=-1)
    return (low >= dimmest) & (high - low <= tint) & (_pinkness(colours) <= pinkest)


def _pinkness(colours: Floats) -> Floats:
    return (colours[..., 0] + colours[..., 2]) / 2 - colours[..., 1]
