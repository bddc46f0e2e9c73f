"""Slides in TIFF files, whoever wrote them."""

import logging
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage
from tiffslide import TiffSlide

from stainops.formats import faults, limits
from stainops.formats.codecs import ICC_TREATMENT, bits_in_use, is_brightfield
from stainops.formats.header_file import HeaderFile
from stainops.formats.library import LibrarySlide
from stainops.formats.slide import Level, Slide
from stainops.formats.staging import StagedFiles
from stainops.formats.tiff.directories import check_and_fetch
from stainops.formats.tiff.pages import grid_of
from stainops.formats.tiff.scan import Channels, Pyramid, Scan, ScanRegion, stack, without_holes
from stainops.formats.tiff.vendors import overlapping_format, scan_of
from stainops.formats.tiles import TiledSlide, TileGrid
from stainops.storage import Entry

_ICC_PROFILE = 34675
# Those that OpenSlide gives bounds, and that QuPath opens with it.
_BOUNDED = ("TIFF", "Leica SCN", "ARGOS AVS")
_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# Conventions of other fields, by which tifffile would regroup the pages or make up more.
_PAGES_AS_STORED = {f"is_{kind}": False for kind in ("lsm", "scanimage", "shaped", "imagej", "uniform")}

# tifffile logs the text that it cannot parse, and a description may name a patient.
_is_opening = ContextVar("is_opening", default=False)
logging.getLogger("tifffile").addFilter(lambda _: not _is_opening.get())


def open_tiff(file: HeaderFile) -> Slide:
    options = {"name": "slide", "is_ndpi": check_and_fetch(file), **_PAGES_AS_STORED}
    token = _is_opening.set(True)
    try:
        file.seek(0)  # NDPI's first directory is slow to parse, and has just been recognised
        vendor = (
            "hamamatsu" if options["is_ndpi"] else TiffSlide.detect_format(file, tifffile_options=options)
        )
        file.seek(0)
        with TiffSlide(file, tifffile_options=options) as slide:
            slide.ts_tifffile.pages.cache = True
            pages = [page.aspage() for page in slide.ts_tifffile.pages]
            _check_whole(file.entry, pages)
            if format := overlapping_format(pages):
                from stainops.formats.library import OpenSlideReader

                return LibrarySlide(format, StagedFiles({"slide.tif": file.entry}), OpenSlideReader)
            return _slide_of(file.entry, scan_of(vendor, slide.ts_tifffile, pages))
    finally:
        _is_opening.reset(token)


def _check_whole(file: Entry, pages: Sequence[TiffPage]) -> None:
    """A file cut within its label is as suspect as one cut within its scan."""
    if any(sum(page.dataoffsets[-1:] + page.databytecounts[-1:]) > file.size for page in pages):
        raise faults.truncated()


def _slide_of(file: Entry, scan: Scan) -> TiledSlide:
    channels = scan.regions[0].images[0]
    _check_channels(channels)
    pyramids = [_pyramid_of(file, region, scan.spacings) for region in scan.regions]
    levels = _place(scan, list(map(without_holes, pyramids)))
    if channels[0].bitspersample == 16 and channels[0].photometric != PHOTOMETRIC.PALETTE:
        levels = _with_bits_in_use(levels)
    if channels[0].photometric in _GREYS and not _is_brightfield(levels[-1][1][0]):
        raise faults.fluorescence()
    icc = ICC_TREATMENT if _ICC_PROFILE in channels[0].tags else None
    slide = TiledSlide(scan.format, levels, scan.mpp, icc)
    if scan.format in _BOUNDED and channels[0].is_tiled:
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


def _pyramid_of(file: Entry, region: ScanRegion, spacings: Sequence[float]) -> Pyramid:
    full = region.images[0][0]
    alike = [
        image
        for image in region.images
        if (image[0].samplesperpixel, image[0].bitspersample) == (full.samplesperpixel, full.bitspersample)
    ]
    return stack([[grid_of(file, image)] for image in alike], spacings)


def _place(scan: Scan, pyramids: Sequence[Pyramid]) -> Pyramid:
    """Put regions on the slide, at each scale that all of them have."""
    if scan.size is None:
        return pyramids[0]
    limits.check_dimensions(*scan.size)
    width, height = scan.size
    placed: Pyramid = []
    for levels in zip(*pyramids, strict=False):
        scale = levels[0][0].downsample
        if any(abs(level.downsample - scale) * max(level.width, level.height) > scale for level, _ in levels):
            break
        grids = [
            replace(grid, x=round(int(region.x) / scale), y=round(int(region.y) / scale))
            for region, (_, (grid,)) in zip(scan.regions, levels, strict=True)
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
    return any(map(is_brightfield, map(grid.colours.to_rgb, grid.spread_of_samples())))
