"""The conventions of each kind of TIFF slide. Only numbers leave here, never a vendor's text."""

import math
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from tifffile import PHOTOMETRIC, TiffPage

from stainops.formats import faults
from stainops.formats.ome import ome_layout
from stainops.formats.pyramid import in_proportion
from stainops.formats.resolution import plausible_mpp
from stainops.formats.tiff_layout import (
    ASSOCIATED,
    Layout,
    Region,
    area_of,
    is_comparable,
    one_region,
    size_of,
    sub_pages,
    tagged_mpp,
)

Pages = Sequence[TiffPage]

_NAMED_AS_ASSOCIATED = re.compile(rf'(^|"name": ")({ASSOCIATED})(?![a-z])', re.IGNORECASE | re.MULTILINE)
_NDPI_MAGNIFICATION, _NDPI_FOCUS = 65421, 65424
_XMP = 700
_TILED_ODDS = 4  # a tiled page is the scan rather than a somewhat larger one in strips
_OVERVIEW_SCALE = 8  # times coarser than the finest region


def layout_of(pages: Pages) -> Layout:
    first = pages[0]
    description = first.description
    if first.is_ndpi:
        return _hamamatsu(pages)
    if first.is_ome or re.search(r"<(\w+:)?OME[ >]", description):
        return ome_layout(pages) or _generic(pages, "OME-TIFF")
    if description.startswith("Aperio"):
        return _aperio(pages)
    if first.software.startswith("Philips") and "DPUfsImport" in description:
        return _philips(pages)
    if "leica-microsystems.com/scn" in description:
        return _leica(pages)
    if first.is_qpi:
        scans = [page for page in pages if re.search("<ImageType>(Full|Reduced)Resolution", page.description)]
        return _generic(scans, "Akoya QPTIFF")
    if any(b"<iScan" in _xmp(page) for page in pages):
        return _ventana(pages)
    if first.software.startswith("MedScan") and re.search(r"OverlapsXY=[ 0]*[1-9]", description):
        raise faults.not_read("Trestle TIFF, whose tiles overlap")
    return _generic(pages, "TIFF")


def _generic(pages: Pages, format: str) -> Layout:
    pages = [page for page in pages if not (_is_associated(page) or page.is_mask)]
    if not pages:
        raise faults.no_scan()
    base = max(pages, key=lambda page: area_of(page) * (_TILED_ODDS if page.is_tiled else 1))
    others = [page for page in pages if page is not base]
    twins = [page for page in others if size_of(page) == size_of(base) and not page.is_reduced]
    if twins and base.samplesperpixel == 1 and base.photometric != PHOTOMETRIC.PALETTE:
        raise faults.fluorescence()
    scans = [
        page
        for page in others
        if is_comparable(page, base)
        and not (
            page.is_reduced or in_proportion(size_of(page), size_of(base)) or _is_padded_half(page, base)
        )
    ]
    if scans:
        raise faults.several_images(len(scans) + 1)
    reductions = [page for page in [*sub_pages(base), *others] if page.is_tiled or page.is_reduced]
    return Layout(format, one_region([base, *reductions]), tagged_mpp(base))


def _is_associated(page: TiffPage) -> bool:
    return bool(_NAMED_AS_ASSOCIATED.search(page.description))


def _is_padded_half(page: TiffPage, base: TiffPage) -> bool:
    sides = zip(size_of(page), size_of(base), (page.tilewidth, page.tilelength), strict=True)
    return area_of(page) < area_of(base) and all(0 <= side - full / 2 < tile for side, full, tile in sides)


def _aperio(pages: Pages) -> Layout:
    """The thumbnail, label and macro are in strips. Further focal planes are no smaller, so are no levels."""
    base = pages[0]
    reductions = [
        page
        for page in pages[1:]
        if page.is_tiled and not _is_associated(page) and area_of(page) < area_of(base)
    ]
    stated = re.search(r"\|\s*MPP\s*=\s*([\d.,eE+-]+)", base.description)
    mpp = plausible_mpp(stated[1]) if stated else tagged_mpp(base)
    return Layout("Aperio SVS", one_region([base, *reductions]), mpp)


def _hamamatsu(pages: Pages) -> Layout:
    """The macro and the map have a negative magnification. The plane in focus is at offset 0."""
    scans = [page for page in pages if page.tags.valueof(_NDPI_MAGNIFICATION, 0) > 0]
    if not scans:
        raise faults.no_scan()
    focus = min((page.tags.valueof(_NDPI_FOCUS, 0) for page in scans), key=abs)
    plane = [page for page in scans if page.tags.valueof(_NDPI_FOCUS, 0) == focus]
    plane.sort(key=area_of, reverse=True)
    return Layout("Hamamatsu NDPI", one_region(plane), tagged_mpp(plane[0]))


def _philips(pages: Pages) -> Layout:
    """Levels are padded to whole tiles, so only their pixel spacings give their scales."""
    root = ElementTree.fromstring(pages[0].description)

    def spacings(path: str) -> list[list[float]]:
        found = root.iterfind(f"{path}/Attribute[@Name='DICOM_PIXEL_SPACING']")
        return [[float(mm) * 1000 for mm in (item.text or "").replace('"', " ").split()] for item in found]

    levels = [page for page in pages if page.is_tiled and not _is_associated(page)]
    of_levels = spacings(".//DataObject[@ObjectType='PixelDataRepresentation']")
    of_scan = spacings(".//DataObject[@ObjectType='DPScannedImage']/Attribute[.='WSI']/..") or of_levels
    downsamples = [float(round(spacing[0] / of_levels[0][0])) for spacing in of_levels]
    mpp = plausible_mpp(*of_scan[0]) if of_scan else None
    return Layout(
        "Philips TIFF", one_region(levels), mpp, downsamples if len(of_levels) == len(levels) else None
    )


def _leica(pages: Pages) -> Layout:
    """Regions lie on a canvas as large as the glass. Lengths are in nanometres."""
    collection = ElementTree.fromstring(pages[0].description).findall("{*}collection")[0]
    canvas = int(collection.attrib["sizeX"]), int(collection.attrib["sizeY"])
    scans = []
    for image in collection.iterfind("{*}image"):
        view = image.findall("{*}view")[0].attrib
        x, y, width, height = (int(view[name]) for name in ("offsetX", "offsetY", "sizeX", "sizeY"))
        if (x, y, width, height) == (0, 0, *canvas):  # the macro
            continue
        if image.findtext(".//{*}illuminationSource", "brightfield").strip() != "brightfield":
            raise faults.fluorescence()
        dimensions = [item.attrib for item in image.iterfind("{*}pixels/{*}dimension")]
        levels = [pages[int(item["ifd"])] for item in dimensions if item.get("z", "0") == "0"]
        levels.sort(key=area_of, reverse=True)
        scans.append((levels, x, y, width / levels[0].imagewidth))
    if not scans:
        raise faults.no_scan()
    nanometres = min(scale for *_, scale in scans)
    scans = [scan for scan in scans if scan[-1] < nanometres * _OVERVIEW_SCALE]
    if any(scale > nanometres * 1.02 for *_, scale in scans):
        raise faults.not_read("Leica SCN whose regions differ in magnification")
    regions = [
        Region([[page] for page in levels], x / nanometres, y / nanometres) for levels, x, y, _ in scans
    ]
    size = math.ceil(canvas[0] / nanometres), math.ceil(canvas[1] / nanometres)
    return Layout("Leica SCN", regions, plausible_mpp(nanometres / 1000), size=size)


def _ventana(pages: Pages) -> Layout:
    xmp = b"".join(map(_xmp, pages))
    if re.search(rb"""Overlap[XY]\s*=\s*["']-?[0.]*[1-9]""", xmp):
        raise faults.not_read("Ventana BIF, whose tiles overlap")
    levels = [page for page in pages if "level=" in page.description]
    if not levels:
        raise faults.not_read("this kind of Ventana BIF")
    stated = re.search(rb"""ScanRes\s*=\s*["']([\d.]+)""", xmp)
    mpp = plausible_mpp(stated[1].decode()) if stated else None
    return Layout("Ventana TIFF", one_region(sorted(levels, key=area_of, reverse=True)), mpp)


def _xmp(page: TiffPage) -> bytes:
    value = page.tags.valueof(_XMP, b"")
    return value.encode() if isinstance(value, str) else bytes(value)
