"""Pen, folds, blood, dust and padding: what must stay out of the fit.

Colour alone finds what no H&E can be. A wash of ink over tissue may well have the colour of another
laboratory's H&E, so it is found by its shape and its distance from the plane of this image's own stains.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from stainops.slides.grid import block_mean, closed, connected, dilate, enlarge, erode, opened, smooth
from stainops.slides.hue import Hue
from stainops.stains.density import RGB, Floats, Mask, optical_density

CELL_MICRONS = 2  # Pixels are averaged into cells at least this wide, which quiets noise and JPEG.
MAX_CELLS = 1000**2
MARK_CELLS = 40  # A stroke or a fold is at least this long, and a nucleus never is.
EDGE_CELLS = 2  # Ink lies above the focal plane, so its edge is soft.

# Total optical densities.
VISIBLE = 0.15
INKY = 0.4
NEARLY_BLACK = 1.8
FOLD_GREEN = 0.72  # In green alone.
BLUE_WASH = 0.08  # In red less blue, over the tissue's own.
RED_WASH = 0.025  # In blue, over the tissue's own.

# Green density away from the plane of the stains: the least that counts, and in SDs of the tissue.
FRINGE, WASH, BLOT = (0.01, 2.0), (0.02, 3.5), (0.045, 7.0)
SLOPES = np.linspace(-0.6, -0.15, 10, dtype=np.float32)  # Of green against tilt, in planes of real H&E.


class Artefacts(NamedTuple):
    ink: Mask
    everything: Mask


def ink_mask(rgb: RGB, white: ArrayLike, mpp: float | None) -> Mask:
    """Pen marks, with their edges."""
    return find_artefacts(rgb, white, mpp).ink


def artefact_mask(rgb: RGB, white: ArrayLike, mpp: float | None) -> Mask:
    """All that is neither glass nor clean tissue, ink included."""
    return find_artefacts(rgb, white, mpp).everything


def find_artefacts(rgb: RGB, white: ArrayLike, mpp: float | None) -> Artefacts:
    """Both masks, for the cost of one."""
    side = _cell_side(rgb, mpp)
    fine = Hue.of(optical_density(block_mean(rgb, side), white))
    hue = fine.smoothed()

    bloody = smooth(smooth(fine.scarlet.astype(np.float32))) > 0.25  # Red cells, and what lies among them.
    odd = (hue.foreign | bloody) & (hue.total > VISIBLE)
    # The densest nuclei are nearly black too, so such a colour counts only in a long mark.
    dusky = (hue.total > NEARLY_BLACK) & (hue.green > 0.345 * hue.total) & (abs(hue.tilt) < 0.2 * hue.total)
    specks = odd & ~dusky
    tissue = (hue.total > VISIBLE) & ~odd

    washes = _washes(fine, hue, tissue)
    marks = _marks(hue, odd | washes, specks | washes, tissue & ~washes)
    ink = dilate(_ink(fine, hue, marks), EDGE_CELLS)
    everything = dilate(marks | _folds(hue, tissue & ~marks), EDGE_CELLS) | specks
    return Artefacts(enlarge(ink, side, rgb.shape), enlarge(everything, side, rgb.shape))


def _cell_side(rgb: RGB, mpp: float | None) -> int:
    pixels = rgb.shape[0] * rgb.shape[1]
    wanted = round(CELL_MICRONS / mpp) if mpp else 2 if pixels > 300**2 else 1
    return max(wanted, math.ceil(math.sqrt(pixels / MAX_CELLS)))


def _marks(hue: Hue, odd: Mask, specks: Mask, tissue: Mask) -> Mask:
    """Unbroken areas of something other than the two stains."""
    marks = opened(specks, 3) | _long(opened(odd, 1), slender=1)
    if tissue.sum() < MARK_CELLS**2:
        return marks
    distance, spread = _off_plane(hue, tissue & ~dilate(marks, EDGE_CELLS))
    fringe, wash, blot = (distance > max(least, sds * spread) for least, sds in (FRINGE, WASH, BLOT))
    marks |= _long(closed(opened(wash | odd, 2), 2), slender=4) | _long(opened(blot, 3), slender=1)
    return connected(opened(fringe | odd, 2), marks) & dilate(marks, MARK_CELLS // 2)


def _washes(fine: Hue, hue: Hue, tissue: Mask) -> Mask:
    """Blue and red ink can lie in the plane of the stains. Unlike them, it tints a stroke without a gap."""
    if tissue.sum() < MARK_CELLS**2:
        return np.zeros_like(tissue)
    usual = _sampled(tissue)
    tilt = hue.tilt.take(usual)
    floor = opened(fine.tilt, 3)
    least = float(max(np.median(floor.take(usual)) + BLUE_WASH, np.percentile(tilt, 80) + BLUE_WASH / 4))
    # At the lower threshold, a strong stroke can merge with blue tissue and lose its shape.
    blue = _strokes((floor > least) & (hue.total > VISIBLE)) | _strokes(floor > least + BLUE_WASH)

    # Strong eosin absorbs blue and green in about the usual ratio, and red ink absorbs more blue.
    excess = hue.blue - np.median(hue.blue.take(usual) / hue.green.take(usual)) * hue.green
    least = max(RED_WASH, 2 * float(np.percentile(abs(excess.take(usual)), 68)))
    return blue | _strokes(opened((excess > least) & (hue.tilt < np.median(tilt) - RED_WASH), 2))


def _strokes(mask: Mask) -> Mask:
    """Long, slender parts, and the pieces that continue them."""
    strokes = _long(closed(mask, 2), slender=8, length=2 * MARK_CELLS)
    return connected(dilate(mask, 5), strokes) & closed(mask, 5) if strokes.any() else strokes


def _sampled(mask: Mask) -> NDArray[np.intp]:
    """The flat indices of enough cells for a median."""
    cells = np.flatnonzero(mask)
    return cells[:: cells.size // 1500 + 1]


def _off_plane(hue: Hue, tissue: Mask) -> tuple[Floats, float]:
    """Each cell's distance from the plane that the tissue's densities lie in, and the tissue's own SD."""
    total, green, tilt = smooth(hue.total), smooth(hue.green), smooth(hue.tilt)
    chosen = _sampled(tissue)
    if not chosen.size:
        return np.zeros_like(total), 0.0
    totals, greens, tilts = (plane.ravel()[chosen] for plane in (total, green, tilt))
    levelled = greens - SLOPES[:, None] * tilts
    shares = np.median(levelled / totals, axis=1)
    spreads = np.percentile(abs(levelled - shares[:, None] * totals), 68, axis=1)

    # Where one stain is scarce, many planes fit. What lies between them may be that stain.
    fitting = np.flatnonzero(spreads <= 1.15 * spreads.min())
    first, last = (green - SLOPES[i] * tilt - shares[i] * total for i in fitting[[0, -1]])
    distance = np.maximum(np.minimum(first, last), -np.maximum(first, last))
    # Dense tissue strays further, because a camera's channels are broad.
    return distance / np.sqrt(np.maximum(total / np.median(totals), 1)), float(spreads.min())


def _ink(fine: Hue, hue: Hue, marks: Mask) -> Mask:
    """The marks that are ink. Blood and pigment are warm in colour, and grainy."""
    if not marks.any():
        return marks
    cool = hue.tilt > -0.12 * hue.total
    even = abs(fine.total - hue.total) < 0.04 * hue.total
    film = marks & (fine.total > INKY)
    inky = erode(film & cool, 1) | erode(film & even & ~hue.brown, 2)
    labels, count = ndimage.label(marks)
    return (np.bincount(labels[inky], minlength=count + 1) > 0.05 * np.bincount(labels.ravel()))[labels]


def _folds(hue: Hue, tissue: Mask) -> Mask:
    """Dark ridges with more of both stains. A band of crowded nuclei has more haematoxylin only."""
    dark = tissue & (hue.green > FOLD_GREEN)
    if dark.sum() < MARK_CELLS:
        return np.zeros_like(dark)
    red = hue.red
    eosin = hue.green - red
    doubled = (red > 2 * np.median(red[tissue])) & (eosin > 1.5 * np.median(eosin[tissue]))
    return _long(opened(closed(dark & doubled, 1), 2), slender=6)


def _long(mask: Mask, slender: float, length: int = MARK_CELLS) -> Mask:
    """The parts that are at least `length` cells long, and `slender` times as long as they are wide."""
    if not mask.any():
        return mask
    labels, _ = ndimage.label(mask)
    boxes = ndimage.find_objects(labels)
    lengths = np.array([0, *(math.hypot(y.stop - y.start, x.stop - x.start) for y, x in boxes)])
    areas = np.bincount(labels.ravel())
    return ((lengths >= length) & (lengths**2 >= slender * areas))[labels]
