"""The conventions of scanner vendors and of OME-TIFF: which pages of a file are the scan, and at what scale.

`layout_of` starts from the vendor that tiffslide detects, and corrects tiffslide where it is wrong. It
returns only pages and numbers, never a vendor's text, which may name a patient.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from xml.etree.ElementTree import Element, fromstring

import numpy as np
from tifffile import PHOTOMETRIC, RESUNIT, TiffFile, TiffPage, TiffPageSeries

from stainops.formats import faults
from stainops.formats.codecs import in_rgb_order
from stainops.formats.limits import plausible_mpp
from stainops.formats.slide import GlassFrame
from stainops.formats.tiff.pages import area_of, size_of, sub_pages, tagged_mpp
from stainops.formats.tiff.pyramid import is_scaled_down

Pages = Sequence[TiffPage]

_ASSOCIATED = r"label|macro|overview|thumbnail"
"""Vendors' names for the images that accompany a scan. The first three can show a patient's name."""
_NAMED_AS_ASSOCIATED = re.compile(rf'(^|"name": ")({_ASSOCIATED})(?![a-z])', re.IGNORECASE | re.MULTILINE)
_XMP, _ARGOS_XML, _NDPI_MAGNIFICATION, _NDPI_FOCUS = 700, 65000, 65421, 65424
_NDPI_OFFSETS = 65422, 65423  # These are XOffsetFromSlideCentre and YOffsetFromSlideCentre.
_NANOMETRES_PER_CENTIMETRE = 1e7
_TILED_PREFERENCE = 4  # A tiled page is chosen as the scan over one in strips up to this many times larger.
_OVERVIEW_SCALE = 8  # A Leica image this many times coarser than the finest one is an overview.

_PHILIPS_LEVEL = ".//DataObject[@ObjectType='PixelDataRepresentation']"
_PHILIPS_SCAN = ".//DataObject[@ObjectType='DPScannedImage']/Attribute[.='WSI']/.."

_MICRONS_PER_UNIT = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
# Only the end of a name is matched, where Bio-Formats puts the word. The rest is often the file's name.
_OME_ASSOCIATED_NAME = re.compile(rf"(^|[ #])({_ASSOCIATED})( image)?$", re.IGNORECASE)
_NOT_A_DYE = re.compile(r"[rgb]?|red|green|blue|(c|ch|channel)?[ :_\d]*|.*bright ?field.*", re.IGNORECASE)
_REGION_SHARE = 1 / 4  # An unnamed image with less than this share of the scan's area counts as a label.


@dataclass(frozen=True)
class Region:
    """One scanned rectangle of a slide."""

    images: Sequence[Pages]
    """The full image, then its possible reductions. Each is one page, or one page per channel."""
    x: float = 0
    """The left edge of the region on the slide, in pixels of level 0."""
    y: float = 0
    """The top edge of the region on the slide, in pixels of level 0."""


@dataclass(frozen=True)
class SlideLayout:
    """The pages of a TIFF file that make up the scan, with their scale and position."""

    format: str
    regions: Sequence[Region]
    mpp: float | None
    spacings: Sequence[float] = ()
    """The width of each image's pixels, in any one unit, if the file states them."""
    size: tuple[int, int] | None = None
    """The (width, height) of the slide in pixels of level 0, if its regions have positions."""


def overlapping_format(pages: Pages) -> str | None:
    """Return the name of the file's format if its tiles overlap, and otherwise None.

    Such a file needs OpenSlide, because tiffslide lays the tiles edge to edge, which repeats tissue.
    """
    first = pages[0]
    if first.software.startswith("MedScan") and re.search(r"OverlapsXY=[ 0]*[1-9]", first.description):
        return "Trestle TIFF"
    has_overlap = re.search(r"""Overlap[XY]\s*=\s*["']-?[0.]*[1-9]""", _tag_text(pages, _XMP))
    return "Ventana BIF" if has_overlap else None


def layout_of(vendor: str | None, tiff: TiffFile, pages: Pages) -> SlideLayout:
    """Return the layout of a TIFF file, given tiffslide's name for its vendor.

    The scale is not taken from tiffslide's `properties`, because they raise on every z-stack.
    """
    first = pages[0]
    if vendor != "hamamatsu" and re.search(r"<(\w+:)?OME[ >]", first.description):
        return _ome_layout(pages) or _generic_layout(pages, "OME-TIFF")
    if vendor == "leica":
        return _leica_layout(tiff)
    if vendor == "philips_tiff":
        return _philips_layout(pages)
    if vendor == "aperio":
        mpp_match = re.search(r"\|\s*MPP\s*=\s*([\d.,eE+-]+)", first.description)
        return _series_layout("Aperio SVS", tiff, pages, mpp_match=mpp_match)
    if vendor == "ventana" or "<iScan" in _tag_text(pages, _XMP):
        mpp_match = re.search(r"""ScanRes\s*=\s*["']([\d.]+)""", _tag_text(pages, _XMP))
        return _series_layout("Ventana TIFF", tiff, pages, mpp_match=mpp_match)
    if vendor == "hamamatsu":
        return _series_layout("Hamamatsu NDPI", tiff, pages, lambda planes: min(planes, key=_defocus))
    if "Argos.Scan.Metadata" in _tag_text([first], _ARGOS_XML):
        return _series_layout("ARGOS AVS", tiff, pages, lambda planes: planes[(len(planes) - 1) // 2])
    return _series_layout("Akoya QPTIFF", tiff, pages) if first.is_qpi else _generic_layout(pages, "TIFF")


def ndpi_glass_frame(page: TiffPage) -> GlassFrame | None:
    """Return where an NDPI page lies on the glass slide, or None if it has no such tags.

    The tags give the nanometres from the centre of the glass to the centre of the page.
    """
    offsets = [page.tags.valueof(tag) for tag in _NDPI_OFFSETS]
    if not (page.is_ndpi and all(isinstance(offset, int) for offset in offsets) and tagged_mpp(page)):
        return None
    across, down = (
        density / _NANOMETRES_PER_CENTIMETRE for density in page.get_resolution(RESUNIT.CENTIMETER)
    )
    centre = page.imagewidth / 2 - offsets[0] * across, page.imagelength / 2 - offsets[1] * down
    return GlassFrame(centre, (across, down))


def _series_layout(
    format: str,
    tiff: TiffFile,
    pages: Pages,
    pick_plane: Callable[[Pages], TiffPage] = itemgetter(0),
    mpp_match: re.Match[str] | None = None,
) -> SlideLayout:
    """Return the layout of a file that holds one pyramid, whose levels tifffile groups into series.

    All pages are considered, because the first series may lack the levels after an uneven step, or an SVS
    file's second page. `pick_plane` chooses among focal planes, and `mpp_match` captures the stated mpp.
    """
    found = [*_series_levels(tiff.series, pick_plane), *pages]
    levels = [page for page in found if (page.is_tiled or page.is_ndpi) and not _is_associated(page)]
    base = max(levels, key=area_of, default=found[0])
    if _is_associated(base):
        raise faults.missing_scan()
    mpp = plausible_mpp(mpp_match[1]) if mpp_match else tagged_mpp(base)
    # Reversing the list makes the first page of each size the one that is kept.
    levels = [base, *{size_of(page): page for page in levels[::-1]}.values()]
    spacings = [1 / page.tags.valueof(_NDPI_MAGNIFICATION) for page in levels if page.is_ndpi]
    return SlideLayout(format, [_region(levels)], mpp, spacings)


def _generic_layout(pages: Pages, format: str) -> SlideLayout:
    """Return the layout of a TIFF from no known vendor, taking its largest image as the scan.

    tiffslide would take the first image, even if that is the label or one of several scans.
    """
    pages = [page for page in pages if not (_is_associated(page) or page.is_mask)]
    if not pages:
        raise faults.missing_scan()
    base = max(pages, key=lambda page: area_of(page) * (_TILED_PREFERENCE if page.is_tiled else 1))
    others = [page for page in pages if page is not base]
    same_size = [page for page in others if size_of(page) == size_of(base) and not page.is_reduced]
    if same_size and base.samplesperpixel == 1 and base.photometric != PHOTOMETRIC.PALETTE:
        raise faults.fluorescence()
    if scans := [page for page in others if _is_other_scan(page, base) and not _is_reduction(page, base)]:
        raise faults.several_images(len(scans) + 1)
    reductions = [page for page in [*sub_pages(base), *others] if page.is_tiled or page.is_reduced]
    return SlideLayout(format, [_region([base, *reductions])], tagged_mpp(base))


def _philips_layout(pages: Pages) -> SlideLayout:
    """Return the layout of a Philips TIFF, with the pixel spacings from its XML.

    The levels are padded, so only the spacings give their scales. tiffslide's mpp may be that of the macro
    image.
    """
    root = fromstring(pages[0].description)

    def spacings(path: str) -> list[list[float]]:
        found = root.iterfind(f"{path}/Attribute[@Name='DICOM_PIXEL_SPACING']")
        return [[float(mm) * 1000 for mm in (item.text or "").replace('"', " ").split()] for item in found]

    levels = [page for page in pages if page.is_tiled and not _is_associated(page)]
    level_spacings = spacings(_PHILIPS_LEVEL)
    scan_spacings = spacings(_PHILIPS_SCAN) or level_spacings
    stated = [spacing[0] for spacing in level_spacings] if len(level_spacings) == len(levels) else []
    mpp = plausible_mpp(*scan_spacings[0]) if scan_spacings else None
    return SlideLayout("Philips TIFF", [_region(levels)], mpp, stated)


def _leica_layout(tiff: TiffFile) -> SlideLayout:
    """Return the layout of a Leica SCN file, in which each series is a region on a slide-sized canvas.

    Lengths in its XML are in nanometres.
    """
    collection = fromstring(tiff.pages.first.description).findall("{*}collection")[0]
    canvas = int(collection.attrib["sizeX"]), int(collection.attrib["sizeY"])
    scans = []
    for image, series in zip(collection.iterfind("{*}image"), tiff.series, strict=False):
        view = image.findall("{*}view")[0].attrib
        x, y, width, height = (int(view[name]) for name in ("offsetX", "offsetY", "sizeX", "sizeY"))
        if (x, y, width, height) == (0, 0, *canvas):  # This is the macro image.
            continue
        if image.findtext(".//{*}illuminationSource", "brightfield").strip() != "brightfield":
            raise faults.fluorescence()
        levels = _series_levels([series], itemgetter(0))
        scans.append((levels, x, y, width / levels[0].imagewidth))
    if not scans:
        raise faults.missing_scan()
    nanometres = min(scale for *_, scale in scans)
    scans = [scan for scan in scans if scan[-1] < nanometres * _OVERVIEW_SCALE]
    if any(scale > nanometres * 1.02 for *_, scale in scans):
        raise faults.unsupported_format("Leica SCN whose regions differ in magnification")
    regions = [_region(levels, x / nanometres, y / nanometres) for levels, x, y, _ in scans]
    size = math.ceil(canvas[0] / nanometres), math.ceil(canvas[1] / nanometres)
    return SlideLayout("Leica SCN", regions, plausible_mpp(nanometres / 1000), size=size)


def _ome_layout(pages: Pages) -> SlideLayout | None:
    """Return the layout of an OME-TIFF, whose XML maps pages to images, channels and focal planes.

    Return None if the XML describes no image, as when the metadata is in a companion file.
    """
    root = fromstring(pages[0].description)
    images = root.findall("{*}Image")
    if not images:
        return None
    scans = [
        (pixels, _ome_channels(pixels, pages, root.get("UUID")))
        for image in images
        if len(images) == 1 or not _OME_ASSOCIATED_NAME.search(image.get("Name", ""))
        for pixels in image.iterfind("{*}Pixels")
    ]
    if not scans:
        raise faults.missing_scan()
    (pixels, channels), *others = sorted(scans, key=lambda scan: -area_of(scan[1][0]))
    base, mpp = channels[0], _ome_mpp(pixels)
    reductions: list[Pages] = list(zip(*map(sub_pages, channels), strict=True))
    for other_pixels, other in others:
        is_reduction = is_scaled_down(size_of(other[0]), size_of(base))
        if (mpp and _ome_mpp(other_pixels) == mpp) or (_is_other_scan(other[0], base) and not is_reduction):
            raise faults.several_images(len(scans))
        if is_reduction:
            reductions.append(other)
    if not reductions:  # Some writers store levels as pages that the XML does not mention.
        reductions = [[page] for page in pages if page.is_reduced and page.is_tiled]
    levels = [level for level in [channels, *reductions] if len(level) == len(channels)]
    region = Region([_ome_rgb_channels(pixels, level) for level in levels])
    if "PhysicalSizeX" not in pixels.attrib:
        mpp = tagged_mpp(base)
    return SlideLayout("OME-TIFF", [region], mpp)


def _ome_channels(pixels: Element, pages: Pages, uuid: str | None) -> list[TiffPage]:
    """Return the page of each channel of an OME image, in the middle focal plane at the first time point."""
    sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in "ZCT"}
    channel = pixels.find("{*}Channel")
    sizes["C"] = max(sizes["C"] // int(channel.get("SamplesPerPixel", 1) if channel is not None else 1), 1)
    axes = pixels.attrib["DimensionOrder"][:1:-1]

    def plane(**place: int) -> int:
        return int(np.ravel_multi_index([place[axis] for axis in axes], [sizes[axis] for axis in axes]))

    def page_of(wanted: int) -> TiffPage:
        for run in pixels.findall("{*}TiffData") or [Element("TiffData")]:
            first = plane(**{axis: int(run.get(f"First{axis}", 0)) for axis in axes})
            count = int(run.get("PlaneCount", run.get("NumPlanes", 1 if "IFD" in run.attrib else len(pages))))
            is_in_this_file = uuid is None or run.findtext("{*}UUID", uuid).strip() == uuid
            if is_in_this_file and first <= wanted < first + count:
                return pages[int(run.get("IFD", 0)) + wanted - first]
        raise faults.unsupported_format("OME-TIFF whose image is spread over several files")

    first = page_of(plane(Z=sizes["Z"] // 2, C=0, T=0))
    if first.samplesperpixel == sizes["C"] > 1:  # The channels are the samples of one page.
        return [first]
    if sizes["C"] > 3:
        raise faults.fluorescence()
    return [page_of(plane(Z=sizes["Z"] // 2, C=number, T=0)) for number in range(sizes["C"])]


def _ome_rgb_channels(pixels: Element, channels: Pages) -> Pages:
    """Return an OME image's channels in RGB order, since converters often store brightfield as three.

    Raises `RejectedError` if a channel is named after a dye, which means fluorescence.
    """
    if len(channels) == 1:
        return channels
    elements = pixels.findall("{*}Channel")
    names = [channel.get("Name", "").lower() for channel in elements]
    fluors = [channel.get("Fluor", "") for channel in elements]
    if not all(map(_NOT_A_DYE.fullmatch, names + fluors)):
        raise faults.fluorescence()
    return in_rgb_order(channels, names)


def _ome_mpp(pixels: Element) -> float | None:
    def microns(axis: str) -> float:
        unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
        return float(pixels.get(f"PhysicalSize{axis}", "0").replace(",", ".")) * _MICRONS_PER_UNIT.get(
            unit, 0
        )

    return plausible_mpp(microns("X"), microns("Y"))


def _region(pages: Pages, x: float = 0, y: float = 0) -> Region:
    """Return a region whose images are one page each."""
    return Region([[page] for page in pages], x, y)


def _series_levels(
    series: Iterable[TiffPageSeries], pick_plane: Callable[[Pages], TiffPage]
) -> list[TiffPage]:
    """Return one page for each level of the series, chosen among its focal planes by `pick_plane`."""
    levels = [level for item in series for level in item.levels]
    if "C" in levels[0].axes:
        raise faults.fluorescence()
    return [pick_plane([page.aspage() for page in level if page]) for level in levels]


def _is_reduction(page: TiffPage, base: TiffPage) -> bool:
    """Return whether a page is a lower resolution of `base`, judging by its flag or its size."""
    sides = zip(size_of(page), size_of(base), (page.tilewidth, page.tilelength), strict=True)
    fits_half = all(0 <= side - full / 2 < tile for side, full, tile in sides)
    is_padded_half = area_of(page) < area_of(base) and fits_half
    return page.is_reduced or is_padded_half or is_scaled_down(size_of(page), size_of(base))


def _is_other_scan(page: TiffPage, largest: TiffPage) -> bool:
    """Return whether a page is large enough to be a second scan, which must not be dropped silently."""
    return page.is_tiled == largest.is_tiled and area_of(page) >= _REGION_SHARE * area_of(largest)


def _is_associated(page: TiffPage) -> bool:
    """Return whether a page is an associated image, such as a label, and not part of the scan."""
    is_macro_or_map = page.is_ndpi and page.tags.valueof(_NDPI_MAGNIFICATION, 0) <= 0
    return is_macro_or_map or bool(_NAMED_AS_ASSOCIATED.search(page.description))


def _defocus(page: TiffPage) -> int:
    """Return the distance of an NDPI page's focal plane from the plane in focus."""
    return abs(page.tags.valueof(_NDPI_FOCUS, 0))


def _tag_text(pages: Pages, tag: int) -> str:
    """Return the values of a tag on all the pages, joined into one string."""
    values = (page.tags.valueof(tag, "") for page in pages)
    return "".join(value.decode("latin-1") if isinstance(value, bytes) else str(value) for value in values)
