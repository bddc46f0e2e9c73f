"""OME-TIFF, whose XML says which pages are the channels and focal planes of which image."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, fromstring

import numpy as np
from tifffile import TiffPage

from stainops.formats import faults
from stainops.formats.channels import in_rgb_order
from stainops.formats.pyramid import in_proportion
from stainops.formats.resolution import plausible_mpp
from stainops.formats.tiff_scan import (
    ASSOCIATED,
    Scan,
    ScanRegion,
    area_of,
    is_comparable,
    size_of,
    sub_pages,
    tagged_mpp,
)

_MICRONS = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
# The whole name, or its end as Bio-Formats writes it. A scan's own name often holds its file's.
_NAMED_AS_ASSOCIATED = re.compile(rf"(^|[ #])({ASSOCIATED})( image)?$", re.IGNORECASE)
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
        if len(images) == 1 or not _NAMED_AS_ASSOCIATED.search(image.get("Name", ""))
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
