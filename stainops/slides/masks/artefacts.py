"""Which colours haematoxylin and eosin can give, and which they cannot.

Both dyes absorb green most, so green holds 39 to 75% of the optical density of any mixture of them. It
holds a third in grey, black and DAB's brown, and less in green.

Pen, folds, blood, and dust: what must stay out of the fit.

Colour alone finds what no H&E can be. A wash of ink over tissue may well have the colour of another
laboratory's H&E, so it is found by its shape and its distance from the plane of this image's own stains.

Which marks on a slide are ink, and which are the edge of its coverslip.

Blood, pigment and dense tissue make marks too. Ink is told from them by a colour that tissue cannot have,
and by lying on top of the section, where it is out of focus. So `even` marks the cells that are as dense as
their neighbours. `tissue` is a sample of clean tissue, and lengths are in cells.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.masks.morphology import (
    at_border,
    block_mean,
    closed,
    connected,
    dilate,
    enlarge,
    erode,
    holding,
    long,
    opened,
    smooth,
    straight,
)
from stainops.stains.density import RGB, Floats, Mask, optical_density

MIN_GREEN = 0.365
HAEMATOXYLIN_TILT = 0.25  # At its bluest.
MAX_TILT = 0.33


@dataclass(frozen=True, eq=False)
class Hue:
    """Optical densities on three axes. Each adds up as the stains do; over `total`, it is a colour."""

    total: Floats
    green: Floats
    tilt: Floats
    """Red less blue: positive for haematoxylin and blue ink, negative for eosin, blood and DAB."""

    @classmethod
    def of(cls, density: Floats) -> Self:
        red, green, blue = np.moveaxis(density, -1, 0)
        return cls(red + green + blue, green.copy(), red - blue)

    def smoothed(self) -> Self:
        return type(self)(smooth(self.total), smooth(self.green), smooth(self.tilt))

    def sampled(self, mask: Mask, count: int = 1500) -> Self:
        """About `count` of the cells in `mask`: enough for a median."""
        cells = np.flatnonzero(mask)
        cells = cells[:: cells.size // count + 1]
        return type(self)(self.total.take(cells), self.green.take(cells), self.tilt.take(cells))

    @property
    def red(self) -> Floats:
        return (self.total - self.green + self.tilt) / 2

    @property
    def blue(self) -> Floats:
        return (self.total - self.green - self.tilt) / 2

    @property
    def grey(self) -> Floats:
        """What is absorbed of red and blue alike. Each stain lets one of the two through."""
        return (self.total - self.green - abs(self.tilt)) / 2

    @property
    def neutral(self) -> Mask:
        """Grey or black."""
        return (abs(self.green - self.total / 3) < 0.03 * self.total) & (abs(self.tilt) < 0.08 * self.total)

    @property
    def foreign(self) -> Mask:
        """Grey, black, brown, yellow, green or pure blue."""
        return (self.green < MIN_GREEN * self.total) | (self.tilt > MAX_TILT * self.total)

    @property
    def scarlet(self) -> Mask:
        """Blood or red ink. They absorb blue nearly as strongly as green, which eosin does not."""
        return (self.blue > 0.82 * self.green) & (self.tilt < -0.24 * self.total) & (self.total > 0.9)

    @property
    def brown(self) -> Mask:
        """DAB, or a pigment such as melanin."""
        return (self.green < 0.38 * self.total) & (self.tilt < -0.1 * self.total)

    @property
    def deep_brown(self) -> Mask:
        """Warmer than an old, yellowed section gets."""
        return self.brown & (self.tilt < -0.2 * self.total)

    @property
    def clearly_pink(self) -> Mask:
        """Redder than any mixture of haematoxylin and DAB, with room for noise."""
        return self.green > 0.435 * self.total + 0.14 * self.tilt

    @property
    def pink(self) -> Mask:
        """Redder than haematoxylin can be, and so holding eosin."""
        return self.green > 0.4 * self.total + 0.3 * np.maximum(self.tilt, 0)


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


DOT, STROKE = 20, 40  # The least lengths. No nucleus is as long.
NIB = 60  # µm: the least width of a stroke.

# Optical densities.
FILM, GREY_FILM = 0.4, 0.8  # In total. Shadows are grey too.
OPAQUE = 0.38  # In the channel that is absorbed least. Whole areas of H&E seldom reach 0.3.
RED_FILM = 0.16  # In blue less red, over the tissue's own.


def marker(hue: Hue, even: Mask, tissue: Hue, cell: float | None) -> Mask:
    """Strokes of black or purple marker, which have haematoxylin's hue but are dark in every channel.

    `cell` is the width of a cell in µm.
    """
    usual = _typical(tissue.grey[tissue.green > 0.44 * tissue.total])
    grey = hue.grey
    if not (cores := grey > max(OPAQUE, 2.5 * usual)).any():
        return cores
    cores &= (hue.green < 0.455 * hue.total) & (hue.tilt < 0.08 * hue.total) & ~hue.brown
    cores = opened(cores, max(round(NIB / 2 / cell), 1) if cell else 1)
    # Crowded nuclei and carbon can be as dark, but are grainy. A longer stroke needs less proof.
    strokes = long(cores, STROKE, slender=5)
    if not (holding(strokes, even, share=0.5) | holding(long(strokes, 3 * STROKE), even, share=0.25)).any():
        return np.zeros_like(cores)
    # The same pen wrote the dots and letters, and ran thin in places.
    thin = opened(grey > max(OPAQUE / 2, 2 * usual), 1) & (hue.green < 0.47 * hue.total)
    return connected(thin & dilate(cores, DOT // 2), cores)


def coverslip(hue: Hue, even: Mask, marks: Mask) -> Mask:
    """Grey lines that come in from the border and run straight on. Unlike ink, they are faint or streaky."""
    lines = at_border(long(closed(marks & hue.neutral, 1), max(min(marks.shape) / 3, STROKE), slender=8))
    lines &= ~holding(lines, even & (hue.total > GREY_FILM), share=0.3)
    return marks & dilate(straight(lines, bend=0.1), 3)


def ink(hue: Hue, even: Mask, tissue: Hue, marks: Mask) -> Mask:
    """The marks that are ink of a colour of its own."""
    film = marks & (hue.total > np.where(hue.neutral, GREY_FILM, FILM))
    bluer = hue.tilt > (max(_typical(tissue.tilt / tissue.total), 0) + 0.06) * hue.total
    pure_red = film & (hue.tilt < -0.32 * hue.total)
    # Fresh blood can be as red, but it pools within the section. Ink makes a stroke, or reaches the glass.
    pure_red &= long(film, STROKE, slender=4) | at_border(pure_red | marks | (hue.total < FILM / 2))
    inky = erode(film & (hue.foreign | pure_red) & ~hue.brown, 1) & even
    inky |= holding(erode(film & bluer, 1), even, share=0.6)  # Crowded nuclei are bluer too, but grainy.
    # A thin stroke has no even middle, but nothing else is so green or so blue.
    vivid = film & ((hue.green < 0.28 * hue.total) | (hue.tilt > MAX_TILT * hue.total)) & ~hue.brown
    inky |= long(vivid, STROKE) | _red_film(hue, tissue, film)
    return long(holding(marks, inky, share=0.1), DOT)


def _red_film(hue: Hue, tissue: Hue, film: Mask) -> Mask:
    """Red ink over tissue has the colour of blood. But it absorbs no red, and fades out where blood ends."""
    redness = _typical(tissue.tilt) - hue.tilt
    red = film & (redness > RED_FILM) & (hue.tilt < -0.17 * hue.total)
    cores = long(opened(red & (hue.tilt < -0.2 * hue.total), 2), STROKE)
    cores = closed(holding(cores, hue.red < 1.25 * _typical(tissue.red), share=0.5), 3)
    if cores.any() and holding(cores & ~erode(cores, 1), erode(redness, 5) > RED_FILM / 2, share=0.5).any():
        return red
    return np.zeros_like(red)


def _typical(values: Floats) -> float:
    """A slide may have no tissue at all."""
    return float(np.median(values)) if values.size else 0
