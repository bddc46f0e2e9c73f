"""Pen, folds, blood, and dust: what must stay out of the fit.

Colour alone finds what no H&E can be. A wash of ink over tissue may well have the colour of another
laboratory's H&E, so it is found by its shape and its distance from the plane of this image's own stains.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.hue import Hue
from stainops.slides.ink import coverslip, ink, marker
from stainops.slides.morphology import block_mean, closed, dilate, enlarge, opened, smooth
from stainops.slides.shapes import connected, holding, long
from stainops.stains.density import RGB, Floats, Mask, optical_density

CELL_MICRONS = 2  # Pixels are averaged into cells at least this wide, which quiets noise and JPEG.
MAX_CELLS = 1000**2
MARK_CELLS = 40  # A stroke or a fold is at least this long, and a nucleus never is.
EDGE_CELLS = 2  # Ink lies above the focal plane, so its edge is soft.

# Total optical densities.
VISIBLE = 0.15
NEARLY_BLACK = 1.8
FOLD_GREEN = 0.72  # In green alone.
BLUE_WASH = 0.08  # In red less blue, over the tissue's own.
RED_WASH = 0.025  # In blue, over the tissue's own.

# Green density away from the plane of the stains: the least that counts, and in SDs of the tissue.
FRINGE, WASH, BLOT = (0.01, 2.0), (0.02, 3.5), (0.045, 7.0)
SLOPES = np.linspace(-0.6, -0.15, 10, dtype=np.float32)  # Of green against tilt, in planes of real H&E.


class Artefacts(NamedTuple):
    ink: Mask
    coverslip: Mask
    folds: Mask
    everything: Mask
    """All that is neither glass nor clean tissue: these three, and blood, pigment and dirt."""


def artefact_mask(rgb: RGB, white: ArrayLike, mpp: float | None) -> Mask:
    return find_artefacts(rgb, white, mpp).everything


def find_artefacts(rgb: RGB, white: ArrayLike, mpp: float | None, downsample: float = 1) -> Artefacts:
    """`downsample` is how far the image has been averaged already."""
    side = _cell_side(rgb, mpp, downsample)
    fine = Hue.of(optical_density(block_mean(rgb, side), white))
    hue = fine.smoothed()

    bloody = smooth(smooth(fine.scarlet.astype(np.float32))) > 0.25  # Red cells, and what lies among them.
    odd = (hue.foreign | bloody) & (hue.total > VISIBLE)
    # The densest nuclei are nearly black too, so such a colour counts only in a long mark.
    dusky = (hue.total > NEARLY_BLACK) & (hue.green > 0.345 * hue.total) & (abs(hue.tilt) < 0.2 * hue.total)
    specks = odd & ~dusky
    tissue = (hue.total > VISIBLE) & ~odd

    even = abs(fine.total - hue.total) < 0.06 * hue.total
    dark = marker(hue, even, hue.sampled(tissue), mpp and mpp * side)
    tissue &= ~dark
    washes = _washes(fine, hue, tissue)
    marks = _marks(hue, odd | washes | dark, specks | washes, tissue & ~washes) | dark
    folds = _folds(hue, tissue & ~marks)
    edge = pen = marks
    if marks.any():
        edge = coverslip(hue, even, marks)
        rest = marks & ~edge
        pen = ink(hue, even, hue.sampled(tissue & ~marks), rest) | holding(rest, dark, 0.2) | (rest & dark)
    pen, edge, folds, marks = (dilate(mask, EDGE_CELLS) for mask in (pen, edge, folds, marks))
    return Artefacts(*(enlarge(mask, side, rgb.shape) for mask in (pen, edge, folds, marks | folds | specks)))


def _cell_side(rgb: RGB, mpp: float | None, downsample: float) -> int:
    pixels = rgb.shape[0] * rgb.shape[1]
    wanted = round(CELL_MICRONS / mpp) if mpp else 2 if pixels > 300**2 and downsample < 2 else 1
    return max(wanted, math.ceil(math.sqrt(pixels / MAX_CELLS)))


def _marks(hue: Hue, odd: Mask, specks: Mask, tissue: Mask) -> Mask:
    """Unbroken areas of something other than the two stains."""
    marks = opened(specks, 3) | long(opened(odd, 1), MARK_CELLS)
    if tissue.sum() < MARK_CELLS**2:
        return marks
    distance, spread = _off_plane(hue, tissue & ~dilate(marks, EDGE_CELLS))
    fringe, wash, blot = (distance > max(least, sds * spread) for least, sds in (FRINGE, WASH, BLOT))
    marks |= long(closed(opened(wash | odd, 2), 2), MARK_CELLS, slender=4) | long(opened(blot, 3), MARK_CELLS)
    return connected(opened(fringe | odd, 2), marks) & dilate(marks, MARK_CELLS // 2)


def _washes(fine: Hue, hue: Hue, tissue: Mask) -> Mask:
    """Blue and red ink can lie in the plane of the stains. Unlike them, it tints a stroke without a gap."""
    if tissue.sum() < MARK_CELLS**2:
        return np.zeros_like(tissue)
    usual = hue.sampled(tissue)
    floor = opened(fine.tilt, 3)
    least = float(
        max(np.median(floor[tissue][::16]) + BLUE_WASH, np.percentile(usual.tilt, 80) + BLUE_WASH / 4)
    )
    # Beside very red tissue, even its own pale rim and the glass are bluer.
    tinted = (hue.total > VISIBLE) & ((hue.tilt > 0) | (hue.total > np.median(usual.total) / 2))
    # At the lower threshold, a strong stroke can merge with blue tissue and lose its shape.
    blue = _strokes((floor > least) & tinted) | _strokes((floor > least + BLUE_WASH) & tinted)

    # Strong eosin absorbs blue and green in about the usual ratio, and red ink absorbs more blue.
    ratio = np.median(usual.blue / usual.green)
    excess = hue.blue - ratio * hue.green
    least = max(RED_WASH, 2 * float(np.percentile(abs(usual.blue - ratio * usual.green), 68)))
    return blue | _strokes(opened((excess > least) & (hue.tilt < np.median(usual.tilt) - RED_WASH), 2))


def _strokes(mask: Mask) -> Mask:
    """Long, slender parts, and the pieces that continue them."""
    strokes = long(closed(mask, 2), 2 * MARK_CELLS, slender=8)
    return connected(dilate(mask, 5), strokes) & closed(mask, 5) if strokes.any() else strokes


def _off_plane(hue: Hue, tissue: Mask) -> tuple[Floats, float]:
    """Each cell's distance from the plane that the tissue's densities lie in, and the tissue's own SD."""
    if not tissue.any():
        return np.zeros_like(hue.total), 0.0
    hue = hue.smoothed()
    usual = hue.sampled(tissue)
    levelled = usual.green - SLOPES[:, None] * usual.tilt
    shares = np.median(levelled / usual.total, axis=1)
    spreads = np.percentile(abs(levelled - shares[:, None] * usual.total), 68, axis=1)

    # Where one stain is scarce, many planes fit. What lies between them may be that stain.
    fitting = np.flatnonzero(spreads <= 1.15 * spreads.min())
    first, last = (hue.green - SLOPES[i] * hue.tilt - shares[i] * hue.total for i in fitting[[0, -1]])
    distance = np.maximum(np.minimum(first, last), -np.maximum(first, last))
    # Dense tissue strays further, because a camera's channels are broad.
    return distance / np.sqrt(np.maximum(hue.total / np.median(usual.total), 1)), float(spreads.min())


def _folds(hue: Hue, tissue: Mask) -> Mask:
    """Dark ridges with more of both stains. A band of crowded nuclei has more haematoxylin only."""
    dark = tissue & (hue.green > FOLD_GREEN)
    if dark.sum() < MARK_CELLS:
        return np.zeros_like(dark)
    red = hue.red
    eosin = hue.green - red
    doubled = (red > 2 * np.median(red[tissue])) & (eosin > 1.5 * np.median(eosin[tissue]))
    return long(opened(closed(dark & doubled, 1), 2), MARK_CELLS, slender=6)
