"""What tiffslide says of a slide, corrected where it errs. No text of a vendor's leaves here."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from xml.etree import ElementTree

from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from stainops.formats import faults
from stainops.formats.pyramid import in_proportion
from stainops.formats.resolution import plausible_mpp
from stainops.formats.tiff_ome import ome_scan
from stainops.formats.tiff_scan import (
    ASSOCIATED,
    Scan,
    ScanRegion,
    area_of,
    is_comparable,
    one_region,
    size_of,
    sub_pages,
    tagged_mpp,
)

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
