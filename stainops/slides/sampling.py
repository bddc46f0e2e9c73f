"""A fixed budget of tissue patches from across a slide."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from stainops.formats.slide import ArraySlide, Box, MosaicSlide, Slide
from stainops.slides.masks.artefacts import artefact_mask
from stainops.slides.masks.morphology import dilate
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.survey import USUAL_MPP, Survey
from stainops.stains.density import RGB, Floats, Mask, Sample

PATCH_SIDE = 256  # the commonest tile size, so that a patch usually costs one tile
MIN_PATCH_SIDE = 224  # Aperio's tiles have 240, and a patch off their grid would cost four
MAX_PATCHES = 96
FULL_SHARE = 0.7  # patches with this much tissue are preferred
FIT_MPP = 2.0  # one scale for all scanners, since nuclei look paler the more they are averaged
USUAL_REDUCTION, MAX_REDUCTION = 4, 8  # to FIT_MPP from 20x and from 40x; the first serves an unknown scale
FIT_SIDE = PATCH_SIDE // USUAL_REDUCTION
MIN_FIT_PIXELS = 100**2
MIN_STACKED, MAX_STACKED = 16, 256
MIN_REDUCED_SIDE = 8  # of a pre-cut patch


@dataclass(frozen=True)
class Crops:
    """The same places at two scales. Both masks hold only clean tissue."""

    native: Sample
    """As scanned, for statistics of the pixels that will be written."""
    reduced: Sample
    """Area-averaged, for the fit. A pyramid's own levels would bring their compression with them."""
    padded: bool = False


def sample_crops(slide: Slide, survey: Survey, region: Mask, seed: int) -> Crops:
    """Patches of `region`, a mask over the overview. A small image is taken whole."""
    boxes = _choose_boxes(slide, survey.downsample, region, seed)
    factor = min(reduction(slide), boxes[0].width, boxes[0].height)
    native = np.stack(list(slide.read_boxes(0, boxes)))
    reduced = np.stack([_reduce(patch, factor) for patch in native])

    allowed = ~survey.artefacts & ~survey.excluded & dilate(survey.section, 1) & (region | ~survey.tissue)
    clean = np.stack([_under(allowed, survey.downsample, box, factor) for box in boxes])
    # Patches show smaller artefacts than the overview did. Unreduced, they would double the cost of a fit.
    if survey.downsample > factor > 1:
        mpp = slide.mpp and slide.mpp * factor
        clean &= ~np.stack([artefact_mask(patch, survey.white, mpp) for patch in reduced])
    _, height, width, _ = native.shape
    clean_native = clean.repeat(factor, axis=2).repeat(factor, axis=1)[:, :height, :width]
    return Crops(
        Sample(native, tissue_mask(native, survey.white) & clean_native, survey.white),
        _within_budget(Sample(reduced, tissue_mask(reduced, survey.white) & clean, survey.white), seed),
        survey.padded,
    )


def stacked(patches: Sequence[RGB], mpp: float | None, seed: int) -> Slide:
    """Patches that were cut from one slide, side by side. Their order makes no difference.

    All are brought to the median size, by cutting or mirroring. Too many are thinned by lot.
    """
    height, width = (median_low(patch.shape[axis] for patch in patches) for axis in (0, 1))
    crops = [
        patch[y : y + height, x : x + width]
        for patch in patches
        for y in range(0, max(patch.shape[0] - height, 0) + 1, height)
        for x in range(0, max(patch.shape[1] - width, 0) + 1, width)
    ]
    crops.sort(key=lambda crop: zlib.crc32(crop.tobytes(), seed % 2**32))
    del crops[_stacked_count(width, height) :]
    gaps = [((0, height - crop.shape[0]), (0, width - crop.shape[1]), (0, 0)) for crop in crops]
    crops = [np.pad(*pair, "symmetric") for pair in zip(crops, gaps, strict=True)]
    # A gap would pass for glass, so the last row is filled with repeats: as few as can be.
    least = math.ceil(math.sqrt(len(crops)))
    columns = min(range(least, 3 * least // 2 + 1), key=lambda columns: -len(crops) % columns)
    crops += crops[: -len(crops) % columns]
    rows = [np.hstack(crops[start : start + columns]) for start in range(0, len(crops), columns)]
    # Even at an unknown scale this is no thumbnail, on which a mitotic figure would pass for ink.
    slide = ArraySlide(np.vstack(rows), mpp or USUAL_MPP)
    slide.patch_size = width, height
    return slide


def specimen(slide: Slide, seed: int) -> Slide:
    """What is surveyed and fitted: the slide itself or, since each is a file to read, some of its patches."""
    if not isinstance(slide, MosaicSlide):
        return slide
    drawn = np.random.default_rng(seed).permutation(slide.patch_count)[: _stacked_count(*slide.patch_size)]
    return stacked(slide.read_patches(drawn.tolist()), slide.mpp, seed)


def reduction(slide: Slide) -> int:
    """How many pixels a side are averaged into one for the fit."""
    factor = min(round(FIT_MPP / slide.mpp), MAX_REDUCTION) if slide.mpp else USUAL_REDUCTION
    if slide.patch_size:
        factor = min(factor, min(slide.patch_size) // MIN_REDUCED_SIDE)
    return max(min(factor, math.isqrt(slide.width * slide.height // MIN_FIT_PIXELS)), 1)


def largest_region(survey: Survey) -> Mask:
    """The largest connected piece of tissue. A pen stroke or a fold across it does not cut it in two."""
    regions, _ = ndimage.label(survey.tissue | survey.artefacts, np.ones((3, 3)))
    sizes = np.bincount(regions[survey.tissue], minlength=1)
    return survey.tissue & (regions == sizes.argmax())


def _choose_boxes(slide: Slide, downsample: float, region: Mask, seed: int) -> list[Box]:
    """None crosses the border of a pre-cut patch."""
    extents = slide.width, slide.height
    unbroken = slide.patch_size or extents
    width, height = sides = list(map(_side, unbroken, slide.tile_size or (PATCH_SIDE, PATCH_SIDE)))
    xs, ys = map(_starts, extents, unbroken, sides)
    shares = _band_means(_band_means(region, ys, height, downsample).T, xs, width, downsample).T.ravel()
    count = MAX_PATCHES * PATCH_SIDE**2 // (width * height) if slide.patch_size else MAX_PATCHES
    chosen = _fullest(shares, count, seed)
    return [Box(int(xs[cell % len(xs)]), int(ys[cell // len(xs)]), width, height) for cell in chosen]


def _stacked_count(width: int, height: int) -> int:
    return min(max(MAX_PATCHES * PATCH_SIDE**2 // (width * height), MIN_STACKED), MAX_STACKED)


def _starts(extent: int, unbroken: int, side: int) -> NDArray[np.intp]:
    return np.add.outer(np.arange(0, extent, unbroken), np.arange(unbroken // side) * side).ravel()


def _fullest(shares: Floats, count: int, seed: int) -> NDArray[np.intp]:
    """Up to `count` cells with some tissue, drawn by lot from those that have most."""
    # Every cell draws its lot whether or not it is eligible, so that pen on some leaves the rest as chosen.
    lots = np.random.default_rng(seed).random(len(shares))
    chosen = np.lexsort((lots, -np.minimum(shares, FULL_SHARE)))[:count]
    return np.sort(chosen[: max(np.count_nonzero(shares), 1)])


def _within_budget(sample: Sample, seed: int) -> Sample:
    """A coarse scan's patches are hardly reduced, so crops are drawn from them, as large as those of 20x."""
    count, height, width = sample.tissue.shape
    if sample.tissue.size <= MAX_PATCHES * FIT_SIDE**2:
        return sample
    rows, columns = math.ceil(height / FIT_SIDE), math.ceil(width / FIT_SIDE)
    height, width = height // rows, width // columns

    def cut(array: NDArray[Any]) -> NDArray[Any]:
        grid = array[:, : rows * height, : columns * width].reshape(count, rows, height, columns, width, -1)
        return grid.swapaxes(2, 3).reshape(-1, height, width, *array.shape[3:])

    crops = Sample(cut(sample.rgb), cut(sample.tissue), sample.white)
    return crops.subset(_fullest(crops.tissue.mean(axis=(1, 2)), MAX_PATCHES, seed))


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
