"""Opening of a TIFF slide, from any vendor.

`open_tiff` checks the file's directories (`directories`), finds the pages that are the scan (`vendors`),
turns each into a tile grid (`pages`), and arranges the grids as levels (`pyramid`).
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC
from tiffslide import TiffSlide

from stainops.formats import faults, limits
from stainops.formats.codecs import bits_in_use, is_brightfield
from stainops.formats.header_file import HeaderFile
from stainops.formats.library import LibrarySlide, OpenSlideReader
from stainops.formats.slide import Level, Slide
from stainops.formats.staging import StagedFiles
from stainops.formats.tiff.directories import check_and_fetch
from stainops.formats.tiff.pages import grid_of
from stainops.formats.tiff.pyramid import build_pyramid
from stainops.formats.tiff.vendors import (
    Pages,
    Region,
    SlideLayout,
    layout_of,
    ndpi_glass_frame,
    overlapping_format,
)
from stainops.formats.tiles import Pyramid, TiledSlide, TileGrid
from stainops.storage import Entry

_ICC_PROFILE_TAG = 34675
# QuPath opens these formats with OpenSlide, and counts coordinates from the bounds that OpenSlide reports.
_FORMATS_WITH_BOUNDS = ("TIFF", "Leica SCN", "ARGOS AVS")
_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# These conventions of other fields are turned off, because tifffile would regroup the pages or invent more.
_PAGES_AS_STORED = {f"is_{kind}": False for kind in ("lsm", "scanimage", "shaped", "imagej", "uniform")}

# tifffile logs the text that it cannot parse, and a description may name a patient.
_is_opening = ContextVar("is_opening", default=False)
logging.getLogger("tifffile").addFilter(lambda _: not _is_opening.get())


def open_tiff(file: HeaderFile) -> Slide:
    """Return the slide in a TIFF file. OpenSlide reads it if its tiles overlap."""
    with tiff_layout(file) as layout:
        if isinstance(layout, str):
            return LibrarySlide(layout, StagedFiles({"slide.tif": file.entry}), OpenSlideReader)
        return _slide_of(file.entry, layout)


@contextmanager
def tiff_layout(file: HeaderFile) -> Iterator[SlideLayout | str]:
    """Open a TIFF file and yield its layout or, if its tiles overlap, only the name of its format."""
    is_ndpi = check_and_fetch(file)
    options = {"name": "slide", "is_ndpi": is_ndpi, **_PAGES_AS_STORED}
    token = _is_opening.set(True)
    try:
        file.seek(0)
        # NDPI is already recognised, and skips detection because its first directory is slow to parse.
        vendor = "hamamatsu" if is_ndpi else TiffSlide.detect_format(file, tifffile_options=options)
        file.seek(0)
        with TiffSlide(file, tifffile_options=options) as slide:
            slide.ts_tifffile.pages.cache = True
            pages = [page.aspage() for page in slide.ts_tifffile.pages]
            _check_not_truncated(file.entry, pages)
            yield overlapping_format(pages) or layout_of(vendor, slide.ts_tifffile, pages)
    finally:
        _is_opening.reset(token)


def _check_not_truncated(file: Entry, pages: Pages) -> None:
    """Raise if any page ends beyond the file. A truncated file is suspect even if only its label is cut."""
    if any(sum(page.dataoffsets[-1:] + page.databytecounts[-1:]) > file.size for page in pages):
        raise faults.truncated()


def _slide_of(file: Entry, layout: SlideLayout) -> TiledSlide:
    channels = layout.regions[0].images[0]
    _check_channels(channels)
    pyramids = [_pyramid_of(file, region, layout.spacings) for region in layout.regions]
    levels = _place_regions(layout, pyramids)
    if channels[0].bitspersample == 16 and channels[0].photometric != PHOTOMETRIC.PALETTE:
        levels = _with_bits_in_use(levels)
    if channels[0].photometric in _GREYS:
        grid = levels[-1][1][0]
        if not any(is_brightfield(grid.colours.to_rgb(tile)) for tile in grid.sample_tiles()):
            raise faults.fluorescence()
    slide = TiledSlide(layout.format, levels, layout.mpp, has_icc=_ICC_PROFILE_TAG in channels[0].tags)
    if layout.format in _FORMATS_WITH_BOUNDS and channels[0].is_tiled:
        slide.origin = _scanned_origin(levels[0][1])
    slide.glass_frame = ndpi_glass_frame(channels[0])
    return slide


def _scanned_origin(grids: Sequence[TileGrid]) -> tuple[int, int]:
    """Return the (x, y) in pixels of the top left corner of the bounding box of the stored tiles."""
    corners = [
        np.argwhere(grid.sizes.any(axis=2).T).min(axis=0) * (grid.tile_width, grid.tile_height)
        + (grid.x, grid.y)
        for grid in grids
        if grid.sizes.any()
    ]
    x, y = np.min(corners or [(0, 0)], axis=0).tolist()
    return x, y


def _check_channels(channels: Pages) -> None:
    """Raise `RejectedError` if an image is greyscale or has the channels of fluorescence."""
    page = channels[0]
    alphas = sum(kind != EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples)
    count = (page.samplesperpixel - alphas) * len(channels)
    if page.photometric in _GREYS and count == 1:
        raise faults.greyscale()
    if count > 4 or (page.photometric in _GREYS and count != 3):
        raise faults.fluorescence()


def _pyramid_of(file: Entry, region: Region, spacings: Sequence[float]) -> Pyramid:
    """Return the pyramid of a region, from the images that have the sample format of its full image."""
    full = region.images[0][0]
    images = [
        image
        for image in region.images
        if (image[0].samplesperpixel, image[0].bitspersample) == (full.samplesperpixel, full.bitspersample)
    ]
    return build_pyramid([[grid_of(file, image)] for image in images], spacings)


def _place_regions(layout: SlideLayout, pyramids: Sequence[Pyramid]) -> Pyramid:
    """Return one pyramid with every region at its position, with the levels that all regions share."""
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
    """Return the pyramid with its bit depth estimated from the pixels of its coarsest level.

    A camera's 12 bits are often stored as 16, with no tag to indicate it.
    """
    samples = (tile for grid in levels[-1][1] for tile in grid.sample_tiles())
    bits = bits_in_use(max((int(tile[..., :3].max()) for tile in samples), default=0))
    return [
        (level, [replace(grid, colours=replace(grid.colours, bits=bits)) for grid in grids])
        for level, grids in levels
    ]
