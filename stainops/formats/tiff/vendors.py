"""What tiffslide says of a slide, corrected where it errs. No text of a vendor's leaves here.

OME-TIFF, whose XML says which pages are the channels and focal planes of which image.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, fromstring

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from stainops.formats import faults
from stainops.formats.limits import plausible_mpp
from stainops.formats.tiff.scan import (
    ASSOCIATED,
    Scan,
    ScanRegion,
    area_of,
    in_proportion,
    is_comparable,
    one_region,
    size_of,
    sub_pages,
    tagged_mpp,
)
from stainops.formats.tiles import in_rgb_order

Pages = Sequence[TiffPage]

_NAMED_AS_ASSOCIATED = re.compile(rf'(^|"name": ")({ASSOCIATED})(?![a-z])', re.IGNORECASE | re.MULTILINE)
_XMP, _ARGOS_XML, _NDPI_MAGNIFICATION, _NDPI_FOCUS = 700, 65000, 65421, 65424
_TILED_ODDS = 4  # a tiled page is the scan rather than a somewhat larger one in strips
_OVERVIEW_SCALE = 8  # times coarser than the finest region


def overlapping_format(pages: Pages) -> str | None:
    """The format's name if its tiles overlap. tiffslide lays those edge to edge, which repeats tissue."""
    first = pages[0]
    if first.software.startswith("MedScan") and re.search(r"OverlapsXY=[ 0]*[1-9]", first.description):
        return "Trestle TIFF"
    return "Ventana BIF" if re.search(r"""Overlap[XY]\s*=\s*["']-?[0.]*[1-9]""", _text(pages, _XMP)) else None


def scan_of(vendor: str | None, tiff: TiffFile, pages: Pages) -> Scan:
    """`vendor` is tiffslide's name. Its `properties` would give the scale, but raise on every z-stack."""
    first = pages[0]
    if vendor != "hamamatsu" and re.search(r"<(\w+:)?OME[ >]", first.description):
        return ome_scan(pages) or _generic(pages, "OME-TIFF")
    if vendor == "leica":
        return _leica(tiff)
    if vendor == "philips_tiff":
        return _philips(pages)
    if vendor == "aperio":
        stated = re.search(r"\|\s*MPP\s*=\s*([\d.,eE+-]+)", first.description)
        return _pyramid("Aperio SVS", tiff, pages, stated=stated)
    if vendor == "ventana" or "<iScan" in _text(pages, _XMP):
        stated = re.search(r"""ScanRes\s*=\s*["']([\d.]+)""", _text(pages, _XMP))
        return _pyramid("Ventana TIFF", tiff, pages, stated=stated)
    if vendor == "hamamatsu":
        return _pyramid("Hamamatsu NDPI", tiff, pages, lambda planes: min(planes, key=_defocus))
    if "Argos.Scan.Metadata" in _text([first], _ARGOS_XML):
        return _pyramid("ARGOS AVS", tiff, pages, lambda planes: planes[(len(planes) - 1) // 2])
    return _pyramid("Akoya QPTIFF", tiff, pages) if first.is_qpi else _generic(pages, "TIFF")


def _pyramid(
    format: str,
    tiff: TiffFile,
    pages: Pages,
    in_focus: Callable[[Pages], TiffPage] = itemgetter(0),
    stated: re.Match[str] | None = None,
) -> Scan:
    """The first series may lack levels: those after an uneven step, or an SVS's second page."""
    found = [*_levels(tiff.series, in_focus), *pages]
    levels = [page for page in found if (page.is_tiled or page.is_ndpi) and not _is_associated(page)]
    base = max(levels, key=area_of, default=found[0])
    if _is_associated(base):
        raise faults.no_scan()
    mpp = plausible_mpp(stated[1]) if stated else tagged_mpp(base)
    levels = [base, *{size_of(page): page for page in levels[::-1]}.values()]  # the first of each size
    spacings = [1 / page.tags.valueof(_NDPI_MAGNIFICATION) for page in levels if page.is_ndpi]
    return Scan(format, one_region(levels), mpp, spacings)


def _levels(series: Iterable[TiffPageSeries], in_focus: Callable[[Pages], TiffPage]) -> list[TiffPage]:
    levels = [level for one in series for level in one.levels]
    if "C" in levels[0].axes:
        raise faults.fluorescence()
    return [in_focus([page.aspage() for page in level if page]) for level in levels]


def _generic(pages: Pages, format: str) -> Scan:
    """tiffslide takes the first image for the slide, though it be the label, or one scan of several."""
    pages = [page for page in pages if not (_is_associated(page) or page.is_mask)]
    if not pages:
        raise faults.no_scan()
    base = max(pages, key=lambda page: area_of(page) * (_TILED_ODDS if page.is_tiled else 1))
    others = [page for page in pages if page is not base]
    twins = [page for page in others if size_of(page) == size_of(base) and not page.is_reduced]
    if twins and base.samplesperpixel == 1 and base.photometric != PHOTOMETRIC.PALETTE:
        raise faults.fluorescence()
    if scans := [page for page in others if is_comparable(page, base) and not _is_reduction(page, base)]:
        raise faults.several_images(len(scans) + 1)
    reductions = [page for page in [*sub_pages(base), *others] if page.is_tiled or page.is_reduced]
    return Scan(format, one_region([base, *reductions]), tagged_mpp(base))


def _is_reduction(page: TiffPage, base: TiffPage) -> bool:
    sides = zip(size_of(page), size_of(base), (page.tilewidth, page.tilelength), strict=True)
    is_padded_half = area_of(page) < area_of(base) and all(
        0 <= side - full / 2 < tile for side, full, tile in sides
    )
    return page.is_reduced or is_padded_half or in_proportion(size_of(page), size_of(base))


def _philips(pages: Pages) -> Scan:
    """Only pixel spacings tell the scales of padded levels. tiffslide's may be the macro's."""
    root = ElementTree.fromstring(pages[0].description)

    def spacings(path: str) -> list[list[float]]:
        found = root.iterfind(f"{path}/Attribute[@Name='DICOM_PIXEL_SPACING']")
        return [[float(mm) * 1000 for mm in (item.text or "").replace('"', " ").split()] for item in found]

    levels = [page for page in pages if page.is_tiled and not _is_associated(page)]
    of_levels = spacings(".//DataObject[@ObjectType='PixelDataRepresentation']")
    of_scan = spacings(".//DataObject[@ObjectType='DPScannedImage']/Attribute[.='WSI']/..") or of_levels
    stated = [spacing[0] for spacing in of_levels] if len(of_levels) == len(levels) else []
    return Scan("Philips TIFF", one_region(levels), plausible_mpp(*of_scan[0]) if of_scan else None, stated)


def _leica(tiff: TiffFile) -> Scan:
    """Each series is a region, on a canvas as large as the glass. Lengths are in nanometres."""
    collection = ElementTree.fromstring(tiff.pages.first.description).findall("{*}collection")[0]
    canvas = int(collection.attrib["sizeX"]), int(collection.attrib["sizeY"])
    scans = []
    for image, series in zip(collection.iterfind("{*}image"), tiff.series, strict=False):
        view = image.findall("{*}view")[0].attrib
        x, y, width, height = (int(view[name]) for name in ("offsetX", "offsetY", "sizeX", "sizeY"))
        if (x, y, width, height) == (0, 0, *canvas):  # the macro
            continue
        if image.findtext(".//{*}illuminationSource", "brightfield").strip() != "brightfield":
            raise faults.fluorescence()
        levels = _levels([series], itemgetter(0))
        scans.append((levels, x, y, width / levels[0].imagewidth))
    if not scans:
        raise faults.no_scan()
    nanometres = min(scale for *_, scale in scans)
    scans = [scan for scan in scans if scan[-1] < nanometres * _OVERVIEW_SCALE]
    if any(scale > nanometres * 1.02 for *_, scale in scans):
        raise faults.not_read("Leica SCN whose regions differ in magnification")
    regions = [
        ScanRegion([[page] for page in levels], x / nanometres, y / nanometres) for levels, x, y, _ in scans
    ]
    size = math.ceil(canvas[0] / nanometres), math.ceil(canvas[1] / nanometres)
    return Scan("Leica SCN", regions, plausible_mpp(nanometres / 1000), size=size)


def _is_associated(page: TiffPage) -> bool:
    is_macro_or_map = page.is_ndpi and page.tags.valueof(_NDPI_MAGNIFICATION, 0) <= 0
    return is_macro_or_map or bool(_NAMED_AS_ASSOCIATED.search(page.description))


def _defocus(page: TiffPage) -> int:
    return abs(page.tags.valueof(_NDPI_FOCUS, 0))


def _text(pages: Pages, tag: int) -> str:
    values = (page.tags.valueof(tag, "") for page in pages)
    return "".join(value.decode("latin-1") if isinstance(value, bytes) else str(value) for value in values)


_MICRONS = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
# The whole name, or its end as Bio-Formats writes it. A scan's own name often holds its file's.
_OME_ASSOCIATED_NAME = re.compile(rf"(^|[ #])({ASSOCIATED})( image)?$", re.IGNORECASE)
_NOT_A_DYE = re.compile(r"[rgb]?|red|green|blue|(c|ch|channel)?[ :_\d]*|.*bright ?field.*", re.IGNORECASE)


def ome_scan(pages: Sequence[TiffPage]) -> Scan | None:
    """None if the XML describes no image, as where it is kept in a companion file."""
    root = fromstring(pages[0].description)
    images = root.findall("{*}Image")
    if not images:
        return None
    scans = [
        (pixels, _channels(pixels, pages, root.get("UUID")))
        for image in images
        if len(images) == 1 or not _OME_ASSOCIATED_NAME.search(image.get("Name", ""))
        for pixels in image.iterfind("{*}Pixels")
    ]
    if not scans:
        raise faults.no_scan()
    (pixels, channels), *others = sorted(scans, key=lambda scan: -area_of(scan[1][0]))
    base, mpp = channels[0], _mpp(pixels)
    reductions: list[Sequence[TiffPage]] = list(zip(*map(sub_pages, channels), strict=True))
    for other_pixels, other in others:
        is_reduction = in_proportion(size_of(other[0]), size_of(base))
        if (mpp and _mpp(other_pixels) == mpp) or (is_comparable(other[0], base) and not is_reduction):
            raise faults.several_images(len(scans))
        if is_reduction:
            reductions.append(other)
    if not reductions:  # some writers put the levels among the pages, and do not mention them
        reductions = [[page] for page in pages if page.is_reduced and page.is_tiled]
    levels = [_as_rgb(pixels, level) for level in [channels, *reductions] if len(level) == len(channels)]
    return Scan(
        "OME-TIFF", [ScanRegion(levels)], mpp if "PhysicalSizeX" in pixels.attrib else tagged_mpp(base)
    )


def _channels(pixels: Element, pages: Sequence[TiffPage], uuid: str | None) -> list[TiffPage]:
    """The page of each channel, in the middle focal plane at the first time point."""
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
            is_here = uuid is None or run.findtext("{*}UUID", uuid).strip() == uuid
            if is_here and first <= wanted < first + count:
                return pages[int(run.get("IFD", 0)) + wanted - first]
        raise faults.not_read("OME-TIFF whose image is spread over several files")

    first = page_of(plane(Z=sizes["Z"] // 2, C=0, T=0))
    if first.samplesperpixel == sizes["C"] > 1:  # the channels are the samples of one page
        return [first]
    if sizes["C"] > 3:
        raise faults.fluorescence()
    return [page_of(plane(Z=sizes["Z"] // 2, C=number, T=0)) for number in range(sizes["C"])]


def _as_rgb(pixels: Element, channels: Sequence[TiffPage]) -> Sequence[TiffPage]:
    """Converters often store brightfield as three channels. One that is named for a dye is fluorescence."""
    if len(channels) == 1:
        return channels
    described = pixels.findall("{*}Channel")
    names = [channel.get("Name", "").lower() for channel in described]
    if not all(
        _NOT_A_DYE.fullmatch(name) for name in [*names, *(item.get("Fluor", "") for item in described)]
    ):
        raise faults.fluorescence()
    return in_rgb_order(channels, names)


def _mpp(pixels: Element) -> float | None:
    def microns(axis: str) -> float:
        unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
        return float(pixels.get(f"PhysicalSize{axis}", "0").replace(",", ".")) * _MICRONS.get(unit, 0)

    return plausible_mpp(microns("X"), microns("Y"))
