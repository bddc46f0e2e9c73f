"""Which marks on a slide are ink, and which are the edge of its coverslip.

Blood, pigment and dense tissue make marks too. Ink is told from them by a colour that tissue cannot have,
and by lying on top of the section, where it is out of focus. So `even` marks the cells that are as dense as
their neighbours. `tissue` is a sample of clean tissue, and lengths are in cells.
"""

import numpy as np

from stainops.slides.hue import MAX_TILT, Hue
from stainops.slides.morphology import closed, dilate, erode, opened
from stainops.slides.shapes import at_border, connected, holding, long, straight
from stainops.stains.density import Floats, Mask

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
