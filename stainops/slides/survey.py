"""A first look at a whole slide: where its glass, tissue and artefacts are."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Slide
from stainops.slides.annotations import Outlines, filled
from stainops.slides.masks.artefacts import find_artefacts
from stainops.slides.masks.morphology import erode
from stainops.slides.masks.tissue import content_mask, faint_tissue_mask, find_section, tissue_mask
from stainops.slides.masks.white import black_padding, white_level
from stainops.stains.density import RGB, Mask

OVERVIEW_MPP = 8.0
MIN_PIXELS = 500**2  # A small image is seen finer than OVERVIEW_MPP,
MAX_PIXELS = 2000**2  # and a large slide coarser: 22 µm for all of a 75 x 25 mm glass.
MAX_OVERVIEW_MPP = 33.0  # A 50 µm fragment still fills half a pixel. Only MAX_PIXELS overrules this.
USUAL_MPP = 0.5  # Sizes the overview and the margins where the scale is unknown.


@dataclass(frozen=True, eq=False)
class Survey:
    """An overview of a slide, and masks of the overview's shape."""

    overview: RGB
    downsample: float
    """Level-0 pixels per overview pixel. The last row and column may reach past the slide."""
    mpp: float | None
    """Of the overview."""
    white: NDArray[np.float64]
    """The (R, G, B) of the glass, or 255 where there is none."""
    padded: bool
    """Whether what was not scanned is black in the file. The overview shows it white."""
    section: Mask
    """Tissue of any darkness, with its fat, blood and folds, less pen and what is excluded."""
    tissue: Mask
    """The part of the section that is clean and stained, and so is fitted."""
    fat: Mask
    ink: Mask
    coverslip: Mask
    folds: Mask
    artefacts: Mask
    """All that is kept out of the fit, ink included."""
    excluded: Mask
    """By a person."""
    content: Mask
    """All that is not surely glass, with a margin."""


def survey(slide: Slide, outlines: Outlines | None = None) -> Survey:
    """Read a coarse level of the slide, measure its white level and draw its masks."""
    downsample = _overview_downsample(slide)
    overview = _read_overview(slide, downsample)
    mpp = slide.mpp * downsample if slide.mpp else None
    padding = black_padding(overview)
    overview[padding] = 255
    white = white_level(overview)
    found = find_artefacts(overview, white, mpp, downsample)

    outlines = outlines or Outlines()
    drawn, pen, excluded = (
        filled(area, overview.shape, downsample)
        for area in (outlines.tissue, outlines.pen, outlines.excluded)
    )
    ink = found.ink & ~drawn | pen
    artefacts = found.everything | pen
    content = content_mask(overview, white, mpp or USUAL_MPP * downsample)
    stained = tissue_mask(overview, white) & content
    # An image of unknown scale may be a thumbnail, in which wide gaps must not be closed.
    scale = mpp or max(USUAL_MPP * downsample, OVERVIEW_MPP)
    foreign = ink | found.coverslip | padding
    section, fat = find_section(overview, white, scale, stained & ~artefacts, foreign)
    section = drawn if outlines.tissue is not None else (section & content | stained & ~artefacts) & ~foreign
    section &= ~ink & ~excluded

    clean = section & ~artefacts
    tissue = stained & clean
    if not erode(tissue, 1).any():  # Fat and faded tissue may show their stain only at full resolution.
        tissue |= faint_tissue_mask(overview, white) & clean
    return Survey(
        overview=overview,
        downsample=downsample,
        mpp=mpp,
        white=white,
        padded=bool(padding.any()),
        section=section,
        tissue=tissue,
        fat=fat & clean & ~tissue,
        ink=ink,
        coverslip=found.coverslip,
        folds=found.folds & section,
        artefacts=artefacts,
        excluded=excluded,
        content=content | section,
    )


def _overview_downsample(slide: Slide) -> float:
    area = slide.width * slide.height
    mpp = slide.mpp or USUAL_MPP
    wanted = min(OVERVIEW_MPP / mpp, math.sqrt(area / MIN_PIXELS))
    finest = math.sqrt(area / MAX_PIXELS)
    wanted = max(wanted, finest, 1)
    # A level that is a little too coarse beats a finer one, which costs 4 to 16 times the bytes.
    level = max(level.downsample for level in slide.levels if level.downsample <= 1.5 * wanted)
    multiple = level * max(round(wanted / level), math.ceil(finest / level), 1)
    return min(multiple, max(MAX_OVERVIEW_MPP / mpp, wanted))


def _read_overview(slide: Slide, downsample: float) -> RGB:
    width, height = math.ceil(slide.width / downsample), math.ceil(slide.height / downsample)
    overview = next(read_scaled(slide, downsample, [Box(0, 0, width, height)]))
    # A last pixel that hangs over the edge is blended with white, and would pass for glass.
    if width > max(slide.width / downsample, 1):
        overview[:, -1] = np.minimum(overview[:, -1], overview[:, -2])
    if height > max(slide.height / downsample, 1):
        overview[-1] = np.minimum(overview[-1], overview[-2])
    return overview
