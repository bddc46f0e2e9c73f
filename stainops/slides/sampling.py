"""A fixed budget of tissue patches from across a slide."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from stainops.formats.slide import Box, Slide
from stainops.slides.artefacts import artefact_mask
from stainops.slides.masks import tissue_mask
from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Floats, Mask
from stainops.stains.sample import Sample

PATCH_SIDE = 256  # the commonest tile size, so that a patch usually costs one tile
MIN_PATCH_SIDE = 224  # Aperio's tiles have 240, and a patch off their grid would cost four
MAX_PATCHES = 96
FULL_SHARE = 0.7  # patches with this much tissue are preferred
FIT_MPP = (0.9, 2.1)  # 1 to 2 µm, with room for scanners that are a little off 20x and 40x
USUAL_REDUCTION = 4  # lands in FIT_MPP from both 20x and 40x, so it also serves where the scale is unknown
MIN_FIT_PIXELS = 100**2


@dataclass(frozen=True)
class Patches:
    """The same places at two scales. Both masks hold only clean tissue."""

    native: Sample
    """As scanned, for statistics of the pixels that will be written."""
    reduced: Sample
    """Area-averaged, for the fit. A pyramid's own levels would bring their compression with them."""


def sample_patches(slide: Slide, survey: Survey, region: Mask, seed: int) -> Patches:
    """Patches of `region`, a mask over the overview. A small image is taken whole."""
    boxes = _choose_boxes(slide, survey.downsample, region, seed)
    factor = min(reduction(slide), boxes[0].width, boxes[0].height)
    native = np.stack(list(slide.read_boxes(0, boxes)))
    reduced = np.stack([_reduce(patch, factor) for patch in native])

    allowed = ~survey.artefacts & (region | ~survey.tissue)
    clean = np.stack([_under(allowed, survey.downsample, box, factor) for box in boxes])
    if survey.downsample > factor:  # the patches show smaller artefacts than the overview did
        mpp = slide.mpp and slide.mpp * factor
        clean &= ~np.stack([artefact_mask(patch, survey.white, mpp) for patch in reduced])
    clean_native = clean.repeat(factor, axis=2).repeat(factor, axis=1)[
        :, : native.shape[1], : native.shape[2]
    ]
    return Patches(
        Sample(native, tissue_mask(native, survey.white) & clean_native, survey.white),
        Sample(reduced, tissue_mask(reduced, survey.white) & clean, survey.white),
    )


def reduction(slide: Slide) -> int:
    """How many pixels a side are averaged into one for the fit."""
    factor = USUAL_REDUCTION
    if slide.mpp:
        finest, coarsest = (mpp / slide.mpp for mpp in FIT_MPP)
        factor = min(max(factor, math.ceil(finest)), math.floor(coarsest))
    return max(min(factor, math.isqrt(slide.width * slide.height // MIN_FIT_PIXELS)), 1)


def largest_region(survey: Survey) -> Mask:
    """The largest connected piece of tissue. A pen stroke or a fold across it does not cut it in two."""
    pieces, _ = ndimage.label(survey.tissue | survey.artefacts, np.ones((3, 3)))
    sizes = np.bincount(pieces[survey.tissue], minlength=1)
    return survey.tissue & (pieces == sizes.argmax())


def _choose_boxes(slide: Slide, downsample: float, region: Mask, seed: int) -> list[Box]:
    width, height = map(_side, (slide.width, slide.height), slide.tile_size or (PATCH_SIDE, PATCH_SIDE))
    xs, ys = np.arange(slide.width // width) * width, np.arange(slide.height // height) * height
    shares = _band_means(_band_means(region, ys, height, downsample).T, xs, width, downsample).T.ravel()
    # Every cell draws its lot whether or not it is eligible, so that pen on some leaves the rest as chosen.
    lots = np.random.default_rng(seed).random(len(shares))
    chosen = np.lexsort((lots, -np.minimum(shares, FULL_SHARE)))[:MAX_PATCHES]
    chosen = np.sort(chosen[: max(np.count_nonzero(shares), 1)])
    return [Box(int(xs[cell % len(xs)]), int(ys[cell // len(xs)]), width, height) for cell in chosen]


def _side(extent: int, tile: int) -> int:
    """Few patches shrink to cover the extent; many keep to the grid of tiles, and skip the last sliver."""
    count = math.ceil(extent / PATCH_SIDE)
    if count <= 16:
        return extent // count
    return tile if MIN_PATCH_SIDE <= tile < PATCH_SIDE else PATCH_SIDE


def _band_means(plane: Mask | Floats, starts: NDArray[np.intp], side: int, downsample: float) -> Floats:
    """The means of the overview's rows that each band of `side` level-0 rows touches."""
    first = np.minimum((starts / downsample).astype(np.intp), len(plane) - 1)
    last = np.clip(np.ceil((starts + side) / downsample).astype(np.intp), first + 1, len(plane))
    return np.stack([plane[a:b].mean(axis=0) for a, b in zip(first, last, strict=True)])


def _reduce(patch: RGB, factor: int) -> RGB:
    return np.asarray(Image.fromarray(patch).reduce(factor))


def _under(mask: Mask, downsample: float, box: Box, factor: int) -> Mask:
    """The part of an overview's mask that lies under a reduced patch."""
    rows = (np.arange(box.y, box.y + box.height, factor) + factor // 2) / downsample
    columns = (np.arange(box.x, box.x + box.width, factor) + factor // 2) / downsample
    return mask.take(rows.astype(np.intp), 0, mode="clip").take(columns.astype(np.intp), 1, mode="clip")
