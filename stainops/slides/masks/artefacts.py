"""Artefacts that must stay out of the fit: pen, the coverslip's edge, folds, blood and dust.

Colour alone finds what no H&E can be. Both dyes absorb green most, so green holds 39 to 75% of the optical
density of any mixture of them. It holds a third in grey, black and DAB's brown, and less in green. But a wash
of ink over tissue may have the colour of another laboratory's H&E, so it is found by its shape and by its
distance from the plane of the image's own two stains.

A mark is an unbroken area of something other than the two stains. Blood, pigment and dense tissue make marks
too. Ink is told from them by a colour that tissue cannot have, and by being out of focus, since it lies on
top of the section.

The image is first averaged into cells, and lengths are in cells. Throughout, `fine` holds the cells'
densities and `hue` the same after smoothing. `even` masks the cells that are as dense as their neighbours, as
blurred ink is. `tissue` is clean tissue, as a mask or as a sample of its densities.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from stainops.slides.masks.morphology import (
    block_mean,
    closing,
    dilate,
    enlarge,
    erode,
    opening,
    padded_closing,
    smooth,
)
from stainops.slides.masks.parts import (
    border_parts,
    long_parts,
    parts_overlapping,
    propagate,
    straight_parts,
)
from stainops.stains.density import RGB, Floats, Mask, density_table
from stainops.stains.formulas import compiler
from stainops.stains.quantiles import median, quantile

# H&E stays within these shares of the total optical density.
MIN_GREEN = 0.365
HAEMATOXYLIN_TILT = 0.25  # This is haematoxylin at its bluest.
_MAX_TILT = 0.33

_CELL_MICRONS = 2  # Pixels are averaged into cells at least this wide, to reduce noise and JPEG artefacts.
_MAX_CELLS = 1000**2
_MARK_CELLS = 40  # A stroke or a fold is at least this long, and a nucleus never is.
_DOT_CELLS = 20  # A dot of ink is at least this long, which is still longer than a nucleus.
_EDGE_CELLS = 2  # Ink lies above the focal plane, so its edge is soft.
_NIB_MICRONS = 60  # A marker's stroke is at least this wide.

# These are optical densities, summed over the three channels.
_VISIBLE = 0.15
_GREY_LINE = 0.1  # The edge of a coverslip can be this faint.
_NEARLY_BLACK = 1.8
_FILM, _GREY_FILM = 0.4, 0.8  # A film of ink is this dense. Grey must be denser, as shadows are grey too.

# These are optical densities in single channels.
_FOLD_GREEN = 0.72
_OPAQUE = 0.38  # A marker exceeds this in red and in blue. Whole areas of H&E seldom reach 0.3 in both.
_BLUE_WASH = 0.08  # A blue wash adds this much to the tissue's red minus blue.
_RED_WASH = 0.025  # A red wash adds this much to the tissue's blue.
_RED_FILM = 0.16  # A film of red ink adds this much to the tissue's blue minus red.

# Each pair is a distance from the plane of the stains that a cell must exceed: in green optical density,
# and in SDs of the tissue.
_FRINGE, _WASH, _BLOT = (0.01, 2.0), (0.02, 3.5), (0.045, 7.0)
# In the planes of real H&E, green falls with tilt at one of these slopes.
_SLOPES = np.linspace(-0.6, -0.15, 10, dtype=np.float32)
_Plane = tuple[float, float]  # green per unit of tilt, and per unit of total


@dataclass(frozen=True, eq=False)
class Hue:
    """The optical densities of pixels on three axes, with tests for the colours that matter in H&E.

    Each axis is linear in the amounts of stain. Dividing it by `total` gives a measure of colour alone.
    """

    total: Floats
    """The sum of the red, green and blue densities."""
    green: Floats
    tilt: Floats
    """Red density minus blue: positive for haematoxylin and blue ink, negative for eosin, blood and DAB."""

    @classmethod
    def of(cls, rgb: RGB, white: ArrayLike) -> Self:
        """Convert (..., 3) pixels that were scanned through glass of colour `white`."""
        axes = _hue_axes(
            np.require(rgb.reshape(-1), np.uint8, ["C", "W"]), density_table(white).astype(np.float32)
        )
        return cls(*axes.reshape(3, *rgb.shape[:-1]))

    def smoothed(self) -> Self:
        return type(self)(smooth(self.total), smooth(self.green), smooth(self.tilt))

    def sampled(self, mask: Mask, count: int = 1500) -> Self:
        """Return up to `count` evenly spaced pixels of `mask`. The default is enough for a median."""
        cells = np.flatnonzero(mask)
        cells = cells[:: cells.size // count + 1]
        return type(self)(self.total.take(cells), self.green.take(cells), self.tilt.take(cells))

    @property
    def red(self) -> Floats:
        return (self.total - self.green + self.tilt) * 0.5

    @property
    def blue(self) -> Floats:
        return (self.total - self.green - self.tilt) * 0.5

    @property
    def grey(self) -> Floats:
        """The lesser of the red and blue densities. It is low in H&E, as each stain lets one through."""
        return (self.total - self.green - abs(self.tilt)) * 0.5

    @property
    def neutral(self) -> Mask:
        """The mask of grey and black pixels."""
        return (abs(self.green - self.total / 3) < 0.03 * self.total) & (abs(self.tilt) < 0.08 * self.total)

    @property
    def foreign(self) -> Mask:
        """The mask of colours that H&E cannot have: grey, black, brown, yellow, green and pure blue."""
        return (self.green < MIN_GREEN * self.total) | (self.tilt > _MAX_TILT * self.total)

    @property
    def scarlet(self) -> Mask:
        """The mask of blood and red ink, which, unlike eosin, absorb blue nearly as strongly as green."""
        return (self.blue > 0.82 * self.green) & (self.tilt < -0.24 * self.total) & (self.total > 0.9)

    @property
    def brown(self) -> Mask:
        """The mask of brown pixels, such as those of DAB or melanin."""
        return (self.green < 0.38 * self.total) & (self.tilt < -0.1 * self.total)

    @property
    def deep_brown(self) -> Mask:
        """The mask of browns that are warmer than an old, yellowed section gets."""
        return self.brown & (self.tilt < -0.2 * self.total)

    @property
    def clearly_pink(self) -> Mask:
        """The mask of pixels that are redder than any mix of haematoxylin and DAB, allowing for noise."""
        return self.green > 0.435 * self.total + 0.14 * self.tilt

    @property
    def pink(self) -> Mask:
        """The mask of pixels that are redder than haematoxylin can be, and so must hold eosin."""
        return self.green > 0.4 * self.total + 0.3 * np.maximum(self.tilt, 0)


class Artefacts(NamedTuple):
    """The masks of an image's artefacts, each of the image's height and width."""

    ink: Mask
    coverslip: Mask
    folds: Mask
    everything: Mask
    """The mask of all artefacts: ink, coverslip edge and folds, and also blood, pigment and dirt."""


def find_artefacts(rgb: RGB, white: ArrayLike, mpp: float | None, downsample: float = 1) -> Artefacts:
    """Return the masks of the artefacts in an image.

    Args:
        rgb: A (y, x, 3) overview or crop.
        white: The (R, G, B) colour of the glass.
        mpp: The image's micrometres per pixel, or None if that is unknown.
        downsample: The factor by which the image has already been reduced from level 0.
    """
    side = _cell_side(rgb, mpp, downsample)
    fine = Hue.of(block_mean(rgb, side), white)
    hue = fine.smoothed()

    # Smoothing takes in what lies between the red blood cells.
    if (bloody := fine.scarlet).any():
        bloody = smooth(smooth(bloody.astype(np.float32))) > 0.25
    visible = hue.total > _VISIBLE
    off_colour = (hue.foreign | bloody) & visible
    # The densest nuclei are nearly black too, so such a colour counts only in a long mark.
    dusky = (hue.total > _NEARLY_BLACK) & (hue.green > 0.345 * hue.total) & (abs(hue.tilt) < 0.2 * hue.total)
    specks = off_colour & ~dusky
    tissue = visible & ~off_colour

    even = abs(fine.total - hue.total) < 0.06 * hue.total
    dark = _dark_marker(hue, even, hue.sampled(tissue), mpp and mpp * side)
    tissue &= ~dark
    washes = _find_washes(fine, hue, tissue)
    marks = _find_marks(hue, off_colour | washes | dark, specks | washes, tissue & ~washes) | dark
    folds = _find_folds(hue, tissue & ~marks)
    edge = _coverslip_edge(hue, even, marks)
    pen = rest = marks & ~edge
    marks |= edge
    if not (marks.any() or folds.any()):
        nothing = np.zeros((3, *rgb.shape[:2]), bool)
        return Artefacts(nothing[0], nothing[1], nothing[2], enlarge(specks, side, rgb.shape))
    if rest.any():
        pen = _coloured_ink(hue, even, hue.sampled(tissue & ~marks), rest)
        pen = pen | parts_overlapping(rest, dark, 0.2) | (rest & dark)
    pen, edge, folds, marks = (dilate(mask, _EDGE_CELLS) for mask in (pen, edge, folds, marks))
    return Artefacts(*(enlarge(mask, side, rgb.shape) for mask in (pen, edge, folds, marks | folds | specks)))


def _cell_side(rgb: RGB, mpp: float | None, downsample: float) -> int:
    """Return the width in pixels of the cells into which an image is averaged."""
    pixels = rgb.shape[0] * rgb.shape[1]
    wanted = round(_CELL_MICRONS / mpp) if mpp else 2 if pixels > 300**2 and downsample < 2 else 1
    return max(wanted, math.ceil(math.sqrt(pixels / _MAX_CELLS)))


def _find_marks(hue: Hue, off_colour: Mask, specks: Mask, tissue: Mask) -> Mask:
    """Return a mask of marks: unbroken areas, such as pen strokes, that have the colour of neither stain.

    `off_colour` masks the places of suspect colour, which count only in a long mark. `specks` masks the surer
    ones, which also count in a short one.
    """
    marks = opening(specks, 3) | long_parts(opening(off_colour, 1), _MARK_CELLS)
    if np.count_nonzero(tissue) < _MARK_CELLS**2:
        return marks
    distance, spread = _distance_from_stain_plane(hue, tissue & ~dilate(marks, _EDGE_CELLS))
    fringe, wash, blot = (distance > max(minimum, sds * spread) for minimum, sds in (_FRINGE, _WASH, _BLOT))
    marks |= long_parts(closing(opening(wash | off_colour, 2), 2), _MARK_CELLS, min_aspect=4)
    marks |= long_parts(opening(blot, 3), _MARK_CELLS)
    if not marks.any():
        return marks
    return propagate(opening(fringe | off_colour, 2), marks) & dilate(marks, _MARK_CELLS // 2)


def _find_washes(fine: Hue, hue: Hue, tissue: Mask) -> Mask:
    """Return a mask of the strokes of translucent blue or red ink.

    Such ink can lie in the plane of the stains, but unlike them it tints a whole stroke without a gap.
    """
    if np.count_nonzero(tissue) < _MARK_CELLS**2:
        return np.zeros_like(tissue)
    usual = hue.sampled(tissue)
    floor = opening(fine.tilt, 3)
    bluer_than_most = quantile(usual.tilt, 0.8) + _BLUE_WASH / 4
    threshold = float(max(median(floor[tissue][::16]) + _BLUE_WASH, bluer_than_most))
    # Beside very red tissue, even its own pale rim and the glass are bluer.
    tinted = (hue.total > _VISIBLE) & ((hue.tilt > 0) | (hue.total > median(usual.total) / 2))
    # At the lower threshold, a strong stroke can merge with blue tissue and lose its shape.
    blue = _strokes((floor > threshold) & tinted) | _strokes((floor > threshold + _BLUE_WASH) & tinted)

    # Strong eosin absorbs blue and green in about the usual ratio, and red ink absorbs more blue.
    ratio = median(usual.blue / usual.green)
    excess = hue.blue - ratio * hue.green
    threshold = max(_RED_WASH, 2 * float(quantile(abs(usual.blue - ratio * usual.green), 0.68)))
    return blue | _strokes(opening((excess > threshold) & (hue.tilt < median(usual.tilt) - _RED_WASH), 2))


def _strokes(mask: Mask) -> Mask:
    """Return the long, slender parts of a mask, with the nearby pieces that continue them."""
    if np.count_nonzero(mask) < _MARK_CELLS // 4:  # So few cells cannot be closed into a stroke.
        return np.zeros_like(mask)
    strokes = long_parts(closing(mask, 2), 2 * _MARK_CELLS, min_aspect=8)
    return propagate(dilate(mask, 5), strokes) & closing(mask, 5) if strokes.any() else strokes


def _distance_from_stain_plane(hue: Hue, tissue: Mask) -> tuple[Floats, float]:
    """Return each cell's distance from the plane of the tissue's densities, and the tissue's SD about it."""
    if not tissue.any():
        return np.zeros_like(hue.total), 0.0
    hue = hue.smoothed()
    usual = hue.sampled(tissue)
    levelled = usual.green - _SLOPES[:, None] * usual.tilt
    shares = median(levelled / usual.total)
    spreads = quantile(abs(levelled - shares[:, None] * usual.total), 0.68)

    # Where one stain is scarce, many planes fit. What lies between them may be that stain.
    plausible = np.flatnonzero(spreads <= 1.15 * spreads.min())
    planes = [(_SLOPES[i], shares[i]) for i in plausible[[0, -1]]]
    distances = _distances(
        hue.total.ravel(), hue.green.ravel(), hue.tilt.ravel(), *planes, median(usual.total)
    )
    return distances.reshape(tissue.shape), float(spreads.min())


@compiler(error_model="numpy")
def _distances(
    total: Floats, green: Floats, tilt: Floats, first: _Plane, last: _Plane, usual: float
) -> Floats:
    """Return each cell's distance from the wedge between two planes. `usual` is the tissue's median total."""
    distances = np.empty_like(total)
    for i in range(len(total)):
        one = green[i] - first[0] * tilt[i] - first[1] * total[i]
        other = green[i] - last[0] * tilt[i] - last[1] * total[i]
        # Dense tissue strays further, because a camera's channels are broad.
        distances[i] = max(min(one, other), -max(one, other)) / np.sqrt(max(total[i] / usual, np.float32(1)))
    return distances


def _find_folds(hue: Hue, tissue: Mask) -> Mask:
    """Return a mask of folds, which are dark ridges with more of both stains.

    A band of crowded nuclei is not a fold, because it has more haematoxylin only.
    """
    dark = tissue & (hue.green > _FOLD_GREEN)
    # Most images have no long, dark area at all, which is quicker to see than the medians below.
    if (
        np.count_nonzero(dark) < _MARK_CELLS
        or not long_parts(opening(closing(dark, 1), 2), _MARK_CELLS).any()
    ):
        return np.zeros_like(dark)
    red = hue.red
    eosin = hue.green - red
    doubled = (red > 2 * median(red[tissue])) & (eosin > 1.5 * median(eosin[tissue]))
    return long_parts(opening(closing(dark & doubled, 1), 2), _MARK_CELLS, min_aspect=6)


def _dark_marker(hue: Hue, even: Mask, tissue: Hue, cell_mpp: float | None) -> Mask:
    """Return a mask of black or purple marker, which has haematoxylin's hue but is dark in every channel.

    `cell_mpp` is the width of a cell in micrometres, or None if that is unknown.
    """
    usual = _median_or_zero(tissue.grey[tissue.green > 0.44 * tissue.total])
    grey = hue.grey
    if np.count_nonzero(cores := grey > max(_OPAQUE, 2.5 * usual)) < _MARK_CELLS:
        return np.zeros_like(cores)
    cores &= (hue.green < 0.455 * hue.total) & (hue.tilt < 0.08 * hue.total) & ~hue.brown
    cores = opening(cores, max(round(_NIB_MICRONS / 2 / cell_mpp), 1) if cell_mpp else 1)
    # Crowded nuclei and carbon can be as dark, but are grainy. A longer stroke needs less proof.
    if not (strokes := long_parts(cores, _MARK_CELLS, min_aspect=5)).any():
        return strokes
    longest = long_parts(strokes, 3 * _MARK_CELLS)
    if not (parts_overlapping(strokes, even, 0.5) | parts_overlapping(longest, even, 0.25)).any():
        return np.zeros_like(cores)
    # The same pen wrote the dots and letters, and ran thin in places.
    thin = opening(grey > max(_OPAQUE / 2, 2 * usual), 1) & (hue.green < 0.47 * hue.total)
    return propagate(thin & dilate(cores, _DOT_CELLS // 2), cores)


def _coverslip_edge(hue: Hue, even: Mask, marks: Mask) -> Mask:
    """Return a mask of the coverslip's edge, with the marks that lie on it.

    The edge is a grey line that runs straight in from the image's border. Unlike ink, it is faint or streaky.
    """
    length = max(min(marks.shape) / 3, _MARK_CELLS)
    grey = hue.neutral & (hue.total > _GREY_LINE)
    lines = border_parts(long_parts(closing(grey, 1), length, min_aspect=8))
    if not lines.any():
        return lines
    lines &= ~parts_overlapping(lines, even & (hue.total > _GREY_FILM), share=0.3)
    # The line is not grey where it crosses tissue, so its pieces are joined.
    lines = padded_closing(straight_parts(lines, max_bend=0.1), round(length / 4))
    return (marks | grey) & dilate(lines, 3)


def _coloured_ink(hue: Hue, even: Mask, tissue: Hue, marks: Mask) -> Mask:
    """Return the marks whose colour shows that they are ink."""
    film = marks & (hue.total > np.where(hue.neutral, _GREY_FILM, _FILM))
    bluer = hue.tilt > (max(_median_or_zero(tissue.tilt / tissue.total), 0) + 0.06) * hue.total
    pure_red = film & (hue.tilt < -0.32 * hue.total)
    # Fresh blood can be as red, but it pools within the section. Ink makes a stroke, or reaches the glass.
    reaches_glass = border_parts(pure_red | marks | (hue.total < _FILM / 2))
    pure_red &= long_parts(film, _MARK_CELLS, min_aspect=4) | reaches_glass
    inky = erode(film & (hue.foreign | pure_red) & ~hue.brown, 1) & even
    # Crowded nuclei are bluer too, but they are grainy.
    inky |= parts_overlapping(erode(film & bluer, 1), even, share=0.6)
    # A thin stroke has no even middle, but nothing else is so green or so blue.
    vivid = film & ((hue.green < 0.28 * hue.total) | (hue.tilt > _MAX_TILT * hue.total)) & ~hue.brown
    inky |= long_parts(vivid, _MARK_CELLS) | _red_film(hue, tissue, film)
    return long_parts(parts_overlapping(marks, inky, share=0.1), _DOT_CELLS)


def _red_film(hue: Hue, tissue: Hue, film: Mask) -> Mask:
    """Return the cells of `film` that are red ink over tissue.

    Such ink has the colour of blood. But it absorbs no red, and it fades out, whereas blood ends abruptly.
    """
    redness = _median_or_zero(tissue.tilt) - hue.tilt
    red = film & (redness > _RED_FILM) & (hue.tilt < -0.17 * hue.total)
    cores = long_parts(opening(red & (hue.tilt < -0.2 * hue.total), 2), _MARK_CELLS)
    cores = closing(parts_overlapping(cores, hue.red < 1.25 * _median_or_zero(tissue.red), share=0.5), 3)
    rims = cores & ~erode(cores, 1)
    if cores.any() and parts_overlapping(rims, erode(redness, 5) > _RED_FILM / 2, share=0.5).any():
        return red
    return np.zeros_like(red)


def _median_or_zero(values: Floats) -> float:
    """Return the median, or 0 if there are no values, as on a slide with no tissue."""
    return float(median(values)) if values.size else 0


@compiler()
def _hue_axes(levels: RGB, table: Floats) -> Floats:
    """Return the (3, n) axes of `Hue`, given the 3n levels of n pixels and their (3, 256) densities."""
    axes = np.empty((3, len(levels) // 3), np.float32)
    totals, greens, tilts, pixels = axes[0], axes[1], axes[2], levels.reshape(-1, 3)
    for i in range(len(pixels)):
        red, green, blue = table[0, pixels[i, 0]], table[1, pixels[i, 1]], table[2, pixels[i, 2]]
        totals[i], greens[i], tilts[i] = red + green + blue, green, red - blue
    return axes
