"""Sampling: the crops of tissue from which a slide is fitted.

`sample_crops` reads a fixed budget of crops from across a slide, so that a fit costs the same however large
the slide is. A slide that was cut into patches beforehand is first joined into one image by `join_patches`.
"""

import math
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from stainops.formats.slide import ArraySlide, Box, Mosaic, MosaicSlide, PatchPart, Slide
from stainops.slides.masks.artefacts import find_artefacts
from stainops.slides.masks.morphology import block_mean, dilate
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.survey import USUAL_MPP, Survey
from stainops.stains.density import RGB, Floats, Mask, Sample

_CROP_SIDE = 256  # This is the commonest size of a file's tiles, so a crop usually costs one tile to read.
_MIN_CROP_SIDE = 224  # Aperio's tiles are 240 pixels wide, and a crop off their grid would cost four.
MAX_CROPS = 96
FULL_SHARE = 0.7  # Crops with at least this share of tissue are preferred.

_FIT_MPP = 2.0  # All scanners are fitted at one scale, since nuclei look paler the more they are averaged.
_USUAL_REDUCTION = 4  # This leads from 20x to _FIT_MPP, and is assumed where the scale is unknown.
_MAX_REDUCTION = 8  # This leads from 40x to _FIT_MPP.
_FIT_SIDE = _CROP_SIDE // _USUAL_REDUCTION
_MIN_FIT_PIXELS = 100**2

# These limits apply to slides that were cut into patches beforehand.
_MIN_PATCHES_JOINED, _MAX_PATCHES_JOINED = 16, 256
_MIN_REDUCED_PATCH_SIDE = 8


@dataclass(frozen=True)
class Crops:
    """The crops sampled from a slide, at two scales. The masks of both samples hold only clean tissue."""

    native: Sample
    """The crops as scanned, which give the statistics of the pixels that will be written."""
    reduced: Sample
    """The crops averaged down for the fit. The file's coarser levels would add compression artefacts."""
    padded: bool = False
    """Whether the file fills the area that was not scanned with black."""


def sample_crops(slide: Slide, survey: Survey, region: Mask, seed: int) -> Crops:
    """Read crops from `region`, which is a mask of the overview's shape. A small image is read whole."""
    boxes = _choose_boxes(slide, survey.downsample, region, seed)
    factor = min(reduction_factor(slide), boxes[0].width, boxes[0].height)
    native = np.stack(list(slide.read_boxes(0, boxes)))
    reduced = np.stack([block_mean(crop, factor) for crop in native])

    def under_crops(mask: Mask) -> Mask:
        return np.stack([_mask_under_crop(mask, survey.downsample, box, factor) for box in boxes])

    clean = under_crops(~survey.artefacts & ~survey.excluded & (region | ~survey.tissue))
    # Crops show smaller artefacts than the overview does. Crops that were not reduced are not searched,
    # because that would double the cost of a fit.
    if survey.downsample > factor > 1:
        mpp = slide.mpp and slide.mpp * factor
        clean &= ~np.stack([find_artefacts(crop, survey.white, mpp).everything for crop in reduced])
    native_tissue, reduced_tissue = tissue_mask(native, survey.white), tissue_mask(reduced, survey.white)
    # Stain counts only on or beside the section. The section holds all tissue, and is slower to find.
    stray = clean & ~under_crops(dilate(survey.tissue, 1))
    if (stray & reduced_tissue).any() or (_enlarge_crops(stray, factor, native) & native_tissue).any():
        clean &= under_crops(dilate(survey.section, 1))
    return Crops(
        Sample(native, native_tissue & _enlarge_crops(clean, factor, native), survey.white),
        _limit_to_budget(Sample(reduced, reduced_tissue & clean, survey.white), seed),
        survey.padded,
    )


def image_as_slide(rgb: RGB, mpp: float | None) -> ArraySlide:
    """Return a slide of one (y, x, 3) image in memory.

    An image of unknown scale that is too small for a slide's thumbnail is a tile, and is taken to be at 20x.
    """
    is_tile = max(rgb.shape[:2]) <= _CROP_SIDE
    return ArraySlide(rgb, mpp or (USUAL_MPP if is_tile else None))


def join_patches(patches: Sequence[RGB], mpp: float | None, seed: int) -> Slide:
    """Return a slide that shows the patches of one slide side by side, whatever order they are given in.

    Each (y, x, 3) patch is cut or mirrored to the median size. If there are too many, `seed` picks a subset.
    """
    height, width = (median_low(patch.shape[axis] for patch in patches) for axis in (0, 1))
    pieces = [
        patch[y : y + height, x : x + width]
        for patch in patches
        for y in range(0, max(patch.shape[0] - height, 0) + 1, height)
        for x in range(0, max(patch.shape[1] - width, 0) + 1, width)
    ]
    pieces.sort(key=lambda piece: zlib.crc32(piece.tobytes(), seed % 2**32))
    del pieces[_patch_budget(width, height) :]
    gaps = [((0, height - piece.shape[0]), (0, width - piece.shape[1]), (0, 0)) for piece in pieces]
    pieces = [np.pad(*pair, "symmetric") for pair in zip(pieces, gaps, strict=True)]
    # A gap would pass for glass, so the last row is filled with as few repeats as possible.
    least = math.ceil(math.sqrt(len(pieces)))
    columns = min(range(least, 3 * least // 2 + 1), key=lambda columns: -len(pieces) % columns)
    pieces += pieces[: -len(pieces) % columns]
    rows = [np.hstack(pieces[start : start + columns]) for start in range(0, len(pieces), columns)]
    # With no scale the image could be taken for a thumbnail, on which a mitotic figure would pass for ink.
    slide = ArraySlide(np.vstack(rows), mpp or USUAL_MPP)
    slide.patch_size = width, height
    return slide


def slide_to_fit(slide: Slide, seed: int) -> Slide:
    """Return the slide itself or, if it is made of patches, a random subset of them joined into one image.

    Only a subset is used because each patch is a separate file to read. Regions give pieces instead.
    """
    if not isinstance(slide, MosaicSlide):
        return slide
    mosaic, rng = slide.mosaic, np.random.default_rng(seed)
    if mosaic.sizes:
        parts = _pieces_of_regions(mosaic, rng)
    else:
        drawn = rng.permutation(mosaic.count)[: _patch_budget(mosaic.width, mosaic.height)]
        parts = [(number, mosaic.box(number)) for number in drawn.tolist()]
    return join_patches(slide.read_parts(parts), slide.mpp, seed)


def reduction_factor(slide: Slide) -> int:
    """Return the side of the block of level-0 pixels that is averaged into one pixel for the fit."""
    factor = min(round(_FIT_MPP / slide.mpp), _MAX_REDUCTION) if slide.mpp else _USUAL_REDUCTION
    if slide.patch_size:
        factor = min(factor, min(slide.patch_size) // _MIN_REDUCED_PATCH_SIDE)
    return max(min(factor, math.isqrt(slide.width * slide.height // _MIN_FIT_PIXELS)), 1)


def largest_region(survey: Survey) -> Mask:
    """Return a mask of the largest connected piece of tissue. Pen or a fold across it does not split it."""
    regions, _ = ndimage.label(survey.tissue | survey.artefacts, np.ones((3, 3)))
    sizes = np.bincount(regions[survey.tissue], minlength=1)
    return survey.tissue & (regions == sizes.argmax())


def _pieces_of_regions(mosaic: Mosaic, rng: np.random.Generator) -> list[PatchPart]:
    """Draw pieces of a crop's size evenly from the area of all regions, and list them region by region."""
    regions = [mosaic.box(number) for number in range(mosaic.count)]
    grids = [(max(box.height // _CROP_SIDE, 1), max(box.width // _CROP_SIDE, 1)) for box in regions]
    starts = np.cumsum([0, *map(math.prod, grids)]).tolist()
    pieces = []
    for drawn in sorted(rng.choice(starts[-1], min(starts[-1], MAX_CROPS), replace=False).tolist()):
        number = bisect_right(starts, drawn) - 1
        x, y, width, height = regions[number]
        row, column = divmod(drawn - starts[number], grids[number][1])
        size = min(width, _CROP_SIDE), min(height, _CROP_SIDE)
        pieces.append((number, Box(x + column * _CROP_SIDE, y + row * _CROP_SIDE, *size)))
    return pieces


def _choose_boxes(slide: Slide, downsample: float, region: Mask, seed: int) -> list[Box]:
    """Return the level-0 boxes of the crops to read. No box crosses the border between two patches."""
    extents = slide.width, slide.height
    patch_extents = slide.patch_size or extents
    width, height = sides = list(map(_crop_side, patch_extents, slide.tile_size or (_CROP_SIDE, _CROP_SIDE)))
    xs, ys = map(_crop_starts, extents, patch_extents, sides)
    if len(xs) == len(ys) == 1:
        return [Box(0, 0, width, height)]
    shares = _band_means(_band_means(region, ys, height, downsample).T, xs, width, downsample).T.ravel()
    count = MAX_CROPS * _CROP_SIDE**2 // (width * height) if slide.patch_size else MAX_CROPS
    chosen = _choose_fullest(shares, count, seed)
    return [Box(int(xs[index % len(xs)]), int(ys[index // len(xs)]), width, height) for index in chosen]


def _crop_side(extent: int, tile: int) -> int:
    """Return the side of the crops along an axis of `extent` pixels, in a file whose tiles are `tile` wide.

    On a short axis, the crops shrink so as to cover it. On a long one, they keep to the grid of tiles and
    skip the last sliver.
    """
    count = math.ceil(extent / _CROP_SIDE)
    if count <= 16:
        return extent // count
    return tile if _MIN_CROP_SIDE <= tile < _CROP_SIDE else _CROP_SIDE


def _crop_starts(extent: int, patch_extent: int, side: int) -> NDArray[np.intp]:
    """Return the offsets along one axis at which a crop can start without crossing into another patch."""
    return np.add.outer(np.arange(0, extent, patch_extent), np.arange(patch_extent // side) * side).ravel()


def _band_means(plane: Mask | Floats, starts: NDArray[np.intp], side: int, downsample: float) -> Floats:
    """Return (len(starts), x) means of the overview rows under each band of `side` level-0 rows."""
    first = np.minimum((starts / downsample).astype(np.intp), len(plane) - 1)
    last = np.clip(np.ceil((starts + side) / downsample).astype(np.intp), first + 1, len(plane))
    return np.stack([plane[a:b].mean(axis=0) for a, b in zip(first, last, strict=True)])


def _choose_fullest(shares: Floats, count: int, seed: int) -> NDArray[np.intp]:
    """Return the sorted indices of up to `count` candidate crops with the largest `shares` of tissue.

    Shares above `FULL_SHARE` count as equal, and ties are broken at random. An empty candidate is chosen only
    if all are empty.
    """
    # Even empty candidates get a random number, so that pen on some does not change the choice of the others.
    tiebreaks = np.random.default_rng(seed).random(len(shares))
    chosen = np.lexsort((tiebreaks, -np.minimum(shares, FULL_SHARE)))[:count]
    return np.sort(chosen[: max(np.count_nonzero(shares), 1)])


def _mask_under_crop(mask: Mask, downsample: float, box: Box, factor: int) -> Mask:
    """Resample a mask of the overview to the pixels of the crop at `box`, once reduced by `factor`."""
    rows = (np.arange(box.y, box.y + box.height, factor) + factor // 2) / downsample
    columns = (np.arange(box.x, box.x + box.width, factor) + factor // 2) / downsample
    return mask.take(rows.astype(np.intp), 0, mode="clip").take(columns.astype(np.intp), 1, mode="clip")


def _enlarge_crops(masks: Mask, factor: int, native: RGB) -> Mask:
    """Enlarge the (crop, y, x) masks of reduced crops to the size of the `native` ones."""
    return masks.repeat(factor, axis=2).repeat(factor, axis=1)[:, : native.shape[1], : native.shape[2]]


def _limit_to_budget(sample: Sample, seed: int) -> Sample:
    """Return a sample with no more pixels than the reduced crops of a 20x scan have.

    The crops of a coarse scan are hardly reduced, so they are cut into smaller ones, of which the fullest are
    kept.
    """
    count, height, width = sample.tissue.shape
    if sample.tissue.size <= MAX_CROPS * _FIT_SIDE**2:
        return sample
    rows, columns = math.ceil(height / _FIT_SIDE), math.ceil(width / _FIT_SIDE)
    height, width = height // rows, width // columns

    def cut(array: NDArray[Any]) -> NDArray[Any]:
        grid = array[:, : rows * height, : columns * width].reshape(count, rows, height, columns, width, -1)
        return grid.swapaxes(2, 3).reshape(-1, height, width, *array.shape[3:])

    crops = Sample(cut(sample.rgb), cut(sample.tissue), sample.white)
    return crops.subset(_choose_fullest(crops.tissue.mean(axis=(1, 2)), MAX_CROPS, seed))


def _patch_budget(width: int, height: int) -> int:
    """Return the most patches of this size that are joined for a fit."""
    return min(max(MAX_CROPS * _CROP_SIDE**2 // (width * height), _MIN_PATCHES_JOINED), _MAX_PATCHES_JOINED)
