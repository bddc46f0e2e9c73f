"""Slides in TIFF files, whoever wrote them."""

import logging
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from stainops.formats import faults, limits, pyramid, tiff_directories
from stainops.formats.header_file import HeaderFile
from stainops.formats.pyramid import Pyramid
from stainops.formats.samples import ICC_TREATMENT, bits_in_use
from stainops.formats.slide import Level
from stainops.formats.tiff_layout import Channels, Layout, Region
from stainops.formats.tiff_pages import grid_of
from stainops.formats.tiff_vendors import layout_of
from stainops.formats.tiles import TiledSlide, TileGrid
from stainops.storage import Entry

_ICC_PROFILE = 34675
_BOUNDED = ("TIFF", "Leica SCN")  # those that OpenSlide gives bounds, and that QuPath opens with it
_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# In brightfield some pixels are bright in all three channels at once. In fluorescence next to none are.
_BRIGHT, _BRIGHT_SHARE = 100, 0.1

# tifffile logs the text that it cannot parse, and a description may name a patient.
_is_opening = ContextVar("is_opening", default=False)
logging.getLogger("tifffile").addFilter(lambda _: not _is_opening.get())


def open_tiff(file: HeaderFile) -> TiledSlide:
    is_ndpi = tiff_directories.check_and_fetch(file)
    file.seek(0)
    token = _is_opening.set(True)
    try:
        # Told that a file is not LSM or ScanImage, tifffile gives its pages as they are stored.
        with TiffFile(file, name="slide", is_ndpi=is_ndpi, is_lsm=False, is_scanimage=False) as tiff:  # type: ignore[arg-type]
            return _slide_of(file.entry, [page.aspage() for page in tiff.pages])
    finally:
        _is_opening.reset(token)


def _slide_of(file: Entry, pages: Sequence[TiffPage]) -> TiledSlide:
    for page in pages:  # a file cut within its label is as suspect as one cut within its scan
        if (
            page.dataoffsets
            and page.databytecounts
            and page.dataoffsets[-1] + page.databytecounts[-1] > file.size
        ):
            raise faults.truncated()
    layout = layout_of(pages)
    channels = layout.regions[0].images[0]
    _check_channels(channels)
    pyramids = [_pyramid_of(file, region, layout.downsamples) for region in layout.regions]
    levels = _place(layout, list(map(pyramid.without_holes, pyramids)))
    if channels[0].bitspersample == 16 and channels[0].photometric != PHOTOMETRIC.PALETTE:
        levels = _with_bits_in_use(levels)
    if channels[0].photometric in _GREYS and not _is_brightfield(levels[-1][1][0]):
        raise faults.fluorescence()
    icc = ICC_TREATMENT if _ICC_PROFILE in channels[0].tags else None
    slide = TiledSlide(layout.format, levels, layout.mpp, icc)
    if layout.format in _BOUNDED and channels[0].is_tiled:
        slide.origin = _corner_of_scan(levels[0][1])
    return slide


def _corner_of_scan(grids: Sequence[TileGrid]) -> tuple[int, int]:
    corners = [
        np.argwhere(grid.sizes.any(axis=2).T).min(axis=0) * (grid.tile_width, grid.tile_height)
        + (grid.x, grid.y)
        for grid in grids
        if grid.sizes.any()
    ]
    x, y = np.min(corners or [(0, 0)], axis=0).tolist()
    return x, y


def _check_channels(channels: Channels) -> None:
    page = channels[0]
    alphas = sum(kind != EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples)
    count = (page.samplesperpixel - alphas) * len(channels)
    if page.photometric in _GREYS and count == 1:
        raise faults.greyscale()
    if count > 4 or (page.photometric in _GREYS and count != 3):
        raise faults.fluorescence()


def _pyramid_of(file: Entry, region: Region, downsamples: Sequence[float] | None) -> Pyramid:
    full = region.images[0][0]
    alike = [
        image
        for image in region.images
        if (image[0].samplesperpixel, image[0].bitspersample) == (full.samplesperpixel, full.bitspersample)
    ]
    images = [[grid_of(file, image)] for image in alike]
    if downsamples is None:
        return pyramid.stack(images)
    return [
        pyramid.reduced(image, images[0][0], scale) for image, scale in zip(images, downsamples, strict=True)
    ]


def _place(layout: Layout, pyramids: Sequence[Pyramid]) -> Pyramid:
    """Put regions on the slide, at each scale that all of them have."""
    if layout.size is None:
        return pyramids[0]
    limits.check_dimensions(*layout.size)
    width, height = layout.size
    placed: Pyramid = []
    for levels in zip(*pyramids, strict=False):
        scale = levels[0][0].downsample
        if any(abs(level.downsample - scale) * max(level.width, level.height) > scale for level, _ in levels):
            break
        grids = [
            replace(grid, x=round(int(region.x) / scale), y=round(int(region.y) / scale))
            for region, (_, (grid,)) in zip(layout.regions, levels, strict=True)
        ]
        placed.append((Level(max(round(width / scale), 1), max(round(height / scale), 1), scale), grids))
    return placed


def _with_bits_in_use(levels: Pyramid) -> Pyramid:
    """A camera's 12 bits are often stored as 16 with no tag that says so."""
    samples = (tile for grid in levels[-1][1] for tile in grid.spread_of_samples())
    bits = bits_in_use(max((int(tile[..., :3].max()) for tile in samples), default=0))
    return [
        (level, [replace(grid, colours=replace(grid.colours, bits=bits)) for grid in grids])
        for level, grids in levels
    ]


def _is_brightfield(grid: TileGrid) -> bool:
    tiles = map(grid.colours.to_rgb, grid.spread_of_samples())
    return any(np.mean(tile[::4, ::4].min(axis=2) > _BRIGHT) > _BRIGHT_SHARE for tile in tiles)
