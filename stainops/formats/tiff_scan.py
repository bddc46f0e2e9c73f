"""What a vendor's conventions say about a TIFF file: which of its pages are the slide, and at what scale."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tifffile import RESUNIT, TiffPage

from stainops.formats.resolution import MICRONS_PER_INCH, mpp_from_density

Channels = Sequence[TiffPage]
"""The pages of one image: a single one, or one for each channel."""

ASSOCIATED = r"label|macro|overview|thumbnail"
"""What vendors call the pictures that come with a scan. The first three can show a patient's name."""

_MICRONS_PER_UNIT: dict[int, int] = {
    RESUNIT.INCH: MICRONS_PER_INCH,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1000,
    RESUNIT.MICROMETER: 1,
}
_IMAGEJ_MICRONS = re.compile(r"^unit=(micron|um|µm|\\u00B5m)", re.MULTILINE)
_REGION_SHARE = 1 / 4  # an unnamed image with less of the largest one's area is taken for a label


@dataclass(frozen=True)
class ScanRegion:
    """One scanned rectangle."""

    images: Sequence[Channels]
    """The full image first, then whatever may be reductions of it."""
    x: float = 0
    y: float = 0
    """Its place on the slide, in pixels of level 0."""


@dataclass(frozen=True)
class Scan:
    format: str
    regions: Sequence[ScanRegion]
    mpp: float | None
    spacings: Sequence[float] = ()
    """The width of each image's pixels, in any unit, where the file states them."""
    size: tuple[int, int] | None = None
    """Of the slide, where regions are placed on it."""


def one_region(pages: Sequence[TiffPage]) -> list[ScanRegion]:
    return [ScanRegion([[page] for page in pages])]


def size_of(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def area_of(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def is_comparable(page: TiffPage, largest: TiffPage) -> bool:
    """Whether a page looks like another scan, which must not be dropped in silence."""
    return page.is_tiled == largest.is_tiled and area_of(page) >= _REGION_SHARE * area_of(largest)


def sub_pages(page: TiffPage) -> list[TiffPage]:
    """The reductions that hang beneath a page."""
    pages = []
    for number, offset in enumerate(page.subifds or ()):
        page.parent.filehandle.seek(offset)
        pages.append(TiffPage(page.parent, index=(*page.treeindex, number)))
    return pages


def tagged_mpp(page: TiffPage) -> float | None:
    """From the resolution tags."""
    unit = 1 if _IMAGEJ_MICRONS.search(page.description) else _MICRONS_PER_UNIT.get(page.resolutionunit)
    x = page.tags.valueof("XResolution")
    y = page.tags.valueof("YResolution", x)
    if not (unit and isinstance(x, tuple) and isinstance(y, tuple) and x[1] and y[1]):
        return None
    return mpp_from_density(x[0] / x[1], y[0] / y[1], unit)
