"""The survey: a first look at a whole slide, which finds its glass, tissue and artefacts.

`survey` reads a small overview, runs the detectors of `stainops.slides.masks` on it, and applies any outlines
that a person has drawn.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stainops.formats.resampling import read_scaled
from stainops.formats.slide import Box, Slide
from stainops.slides.annotations import Outlines, fill_area
from stainops.slides.masks.artefacts import Artefacts, Hue, find_artefacts
from stainops.slides.masks.glass import clear_glass
from stainops.slides.masks.morphology import erode
from stainops.slides.masks.tissue import (
    content_mask,
    faint_tissue_mask,
    find_section,
    tissue_mask,
    within_content,
)
from stainops.slides.masks.white import black_padding, white_level
from stainops.stains.density import RGB, Mask

_OVERVIEW_MPP = 8.0
_MIN_PIXELS = 500**2  # A small image gets a finer overview than _OVERVIEW_MPP,
_MAX_PIXELS = 2000**2  # and a large one a coarser: 22 µm a pixel for a whole 75 x 25 mm slide.
_MAX_OVERVIEW_MPP = 33.0  # A 50 µm fragment still fills half a pixel. Only _MAX_PIXELS overrules this.
USUAL_MPP = 0.5  # This is assumed for the overview and the margins where the scale is unknown.
_MAX_FIELD_DOWNSAMPLE = 4  # From this reduction on, a nucleus is too small to pass for a mark.
_MANY_ARTEFACTS = 0.05  # This is a share of the image.
_FIELD_BORDER = 0.35  # Tissue covers more than this share of a field's border, and less of a thumbnail's.


@dataclass(frozen=True, eq=False)
class Survey:
    """A (y, x, 3) uint8 overview of a slide, the colour of its glass, and (y, x) boolean masks of it.

    A fit seldom needs the section, the fat or the content, so those masks are computed when first asked for.
    """

    overview: RGB
    downsample: float
    """The width of an overview pixel in level-0 pixels. The last row and column may reach past the slide."""
    mpp: float | None
    """The width of an overview pixel in micrometres, or None if the slide's scale is unknown."""
    white: NDArray[np.float64]
    """The (R, G, B) colour of the glass, or 255 in each channel if no glass is visible."""
    padded: bool
    """Whether the file fills the area that was not scanned with black. The overview shows that area white."""
    ink: Mask
    coverslip: Mask
    artefacts: Mask
    """The mask of everything that is kept out of the fit: ink, coverslip edge, folds, blood and dirt."""
    excluded: Mask
    """The mask of the areas that a person excluded."""
    _padding: Mask
    _ridges: Mask
    _drawn: Mask | None
    """The mask of the section, if a person drew it."""

    @cached_property
    def tissue(self) -> Mask:
        """The part of the section that is clean and stained, and so is fitted."""
        allowed = ~self._covered if self._drawn is None else self._drawn & ~self.ink
        tissue = self._stained & allowed & ~self.excluded & ~self.artefacts
        if not erode(tissue, 1).any():  # Fat and faded tissue may show their stain only at full resolution.
            tissue |= faint_tissue_mask(self._cleared[0], self.white) & self.section & ~self.artefacts
        return tissue

    @cached_property
    def section(self) -> Mask:
        """The mask of all tissue, however faint, with its fat, blood and folds, but not pen or exclusions."""
        section = self._drawn
        if section is None:
            found = self._section_and_fat[0] & self._not_glass
            section = (found | self._stained & ~self.artefacts) & ~self._covered
        return section & ~self.ink & ~self.excluded

    @cached_property
    def fat(self) -> Mask:
        return self._section_and_fat[1] & self.section & ~self.artefacts & ~self.tissue

    @cached_property
    def folds(self) -> Mask:
        return self._ridges & self.section

    @cached_property
    def content(self) -> Mask:
        """The mask of everything that may not be bare glass, with a margin. Only that is written."""
        return self._not_glass | self.section

    def pixels(self, mask: Mask, limit: int) -> RGB:
        """Return the (n, 3) overview pixels within `mask`, evenly thinned to at most `limit`."""
        indices = np.flatnonzero(mask)
        return self.overview.reshape(-1, 3).take(indices[:: indices.size // limit + 1], axis=0)

    @property
    def _covered(self) -> Mask:
        return self.ink | self.coverslip | self._padding

    @property
    def _likely_mpp(self) -> float:
        return self.mpp or USUAL_MPP * self.downsample

    @property
    def _section_mpp(self) -> float:
        """The scale for the section. An image of unknown scale may be a thumbnail, whose gaps are wide."""
        return self.mpp or max(self._likely_mpp, _OVERVIEW_MPP)

    @cached_property
    def _cleared(self) -> tuple[RGB, Mask]:
        return clear_glass(self.overview, self.white, self._section_mpp, self.artefacts)

    @cached_property
    def _not_glass(self) -> Mask:
        return content_mask(self.overview, self.white, self._likely_mpp)

    @cached_property
    def _stained(self) -> Mask:
        stained = tissue_mask(self._cleared[0], self.white)
        scanned = tissue_mask(self.overview, self.white) if self._cleared[1].any() else stained
        if within_content(stained, scanned, self._likely_mpp):
            return stained
        return stained & self._not_glass

    @cached_property
    def _section_and_fat(self) -> tuple[Mask, Mask]:
        (cleared, glass), clean = self._cleared, self._stained & ~self.artefacts
        return find_section(cleared, self.white, self._section_mpp, clean, self._covered, glass)


def survey(slide: Slide, outlines: Outlines | None = None) -> Survey:
    """Read an overview of a slide, measure its white level and compute its masks, corrected by `outlines`."""
    downsample = _overview_downsample(slide)
    overview = _read_overview(slide, downsample)
    mpp = slide.mpp * downsample if slide.mpp else None
    padding = black_padding(overview)
    if padded := bool(padding.any()):
        overview[padding] = 255
    white = white_level(overview)
    detected = _artefacts(overview, white, mpp, downsample)

    outlines = outlines or Outlines()
    drawn, pen, excluded = (
        fill_area(area, overview.shape, downsample)
        for area in (outlines.tissue, outlines.pen, outlines.excluded)
    )
    return Survey(
        overview=overview,
        downsample=downsample,
        mpp=mpp,
        white=white,
        padded=padded,
        ink=detected.ink & ~drawn | pen,
        coverslip=detected.coverslip,
        artefacts=detected.everything | pen,
        excluded=excluded,
        _padding=padding,
        _ridges=detected.folds,
        _drawn=None if outlines.tissue is None else drawn,
    )


def _artefacts(overview: RGB, white: NDArray[np.float64], mpp: float | None, downsample: float) -> Artefacts:
    """Return the artefacts in an overview, whose pixels are `mpp` µm wide if that is known.

    A small image of unknown scale may be the thumbnail of a slide, or a field from within a section. It is
    searched as a thumbnail, where strokes are thin. But a nucleus in a field is as large as a dot of ink on a
    thumbnail, so a field whose marks may be nuclei is searched again at the usual scale.
    """
    found = find_artefacts(overview, white, mpp, downsample)
    if mpp or downsample >= _MAX_FIELD_DOWNSAMPLE:
        return found
    is_marked = found.ink.any() or found.everything.mean() > _MANY_ARTEFACTS
    if is_marked and _may_be_nuclei(overview, white, found.everything):
        return find_artefacts(overview, white, USUAL_MPP * downsample, downsample)
    return found


def _may_be_nuclei(overview: RGB, white: NDArray[np.float64], marks: Mask) -> bool:
    """Return whether marks are bluer than the tissue around them, in an image cut from within a section."""
    tissue = tissue_mask(overview, white)
    border = np.concatenate([tissue[0], tissue[-1], tissue[:, 0], tissue[:, -1]])
    hue = Hue.of(overview, white)
    marked, rest = hue.sampled(marks), hue.sampled(tissue & ~marks)
    is_bluer = marked.tilt.sum() * rest.total.sum() >= rest.tilt.sum() * marked.total.sum()
    return bool(is_bluer and border.mean() > _FIELD_BORDER)


def _overview_downsample(slide: Slide) -> float:
    """Return the width of an overview pixel in level-0 pixels, preferring a multiple of a stored level."""
    area = slide.width * slide.height
    mpp = slide.mpp or USUAL_MPP
    wanted = min(_OVERVIEW_MPP / mpp, math.sqrt(area / _MIN_PIXELS))
    finest = math.sqrt(area / _MAX_PIXELS)
    wanted = max(wanted, finest, 1)
    # A level that is a little too coarse beats a finer one, which costs 4 to 16 times the bytes.
    level = max(level.downsample for level in slide.levels if level.downsample <= 1.5 * wanted)
    multiple = level * max(round(wanted / level), math.ceil(finest / level), 1)
    return min(multiple, max(_MAX_OVERVIEW_MPP / mpp, wanted))


def _read_overview(slide: Slide, downsample: float) -> RGB:
    width, height = math.ceil(slide.width / downsample), math.ceil(slide.height / downsample)
    overview = next(read_scaled(slide, downsample, [Box(0, 0, width, height)]))
    # A last pixel that hangs over the edge is blended with white, and would pass for glass.
    if width > max(slide.width / downsample, 1):
        overview[:, -1] = np.minimum(overview[:, -1], overview[:, -2])
    if height > max(slide.height / downsample, 1):
        overview[-1] = np.minimum(overview[-1], overview[-2])
    return overview
