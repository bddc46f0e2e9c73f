"""Slides in TIFF files, whoever wrote them."""

from dataclasses import replace

import tifffile

from stainops.slides.formats import pyramid, resolution, tiff_directories
from stainops.slides.formats.header_file import HeaderFile
from stainops.slides.formats.samples import ICC_TREATMENT
from stainops.slides.formats.tiff_pages import grid_of
from stainops.slides.formats.tiles import TiledSlide
from stainops.slides.formats import faults
import re


def open_tiff(file: HeaderFile) -> TiledSlide:
    is_ndpi = tiff_directories.check_and_fetch(file)
    file.seek(0)
    tiff = tifffile.TiffFile(file, name="slide", is_ndpi=is_ndpi, _multifile=False)
    first = tiff.pages.first
    if first.samplesperpixel < 3:
        raise faults.fluorescence()
    pages = [first, *(page for page in [*tiff.pages[1:], *(first.pages or [])] if page.is_tiled)]
    stated = re.search(r"MPP = ([\d.]+)", first.description)
    mpp = (
        resolution.plausible_mpp(stated[1])
        if stated
        else resolution.mpp_from_density(*first.get_resolution(2))
    )
    return TiledSlide("TIFF", pyramid.stack([grid_of(file.entry, [page]) for page in pages]), mpp, None)
