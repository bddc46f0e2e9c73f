"""DICOM WSI: a series of files, of which each holds a level, a part of one, or a label or overview."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stainops.errors import UnreadableError
from stainops.formats import faults, pyramid
from stainops.formats.channels import ChannelSlide, in_rgb_order
from stainops.formats.dicom_instances import Instance, read_instance
from stainops.formats.dicom_recognition import identity_of, read_header
from stainops.formats.header_file import HeaderFile
from stainops.formats.recognition import DICOM, OTHER_DICOM
from stainops.formats.samples import ICC_TREATMENT
from stainops.formats.slide import Slide
from stainops.formats.tile_grid import TileGrid
from stainops.formats.tiles import TiledSlide

_SAME_PLACE_MM = 0.05


def open_dicom(files: Sequence[HeaderFile]) -> Slide:
    scans = list(filter(None, files[0].entry.location.each(_read_if_scan, files)))
    if not scans:
        raise faults.no_scan()
    scans.sort(key=lambda scan: (scan.size, -scan.spacing), reverse=True)
    _check_one_region(scans[0], scans)
    _check_concatenations(scans)
    if not any(scan.is_grey for scan in scans):
        return _slide_of(scans)
    paths = sorted({path for scan in scans for path in np.unique(scan.frames["path"])})
    if len(paths) != 3 or not all(scan.is_grey for scan in scans):
        raise faults.greyscale() if len(paths) == 1 else faults.fluorescence()
    return ChannelSlide([_slide_of(_of_path(scans, path)) for path in in_rgb_order(paths, paths)])


def _slide_of(scans: Sequence[Instance]) -> TiledSlide:
    """Philips pads every level to whole tiles, so the coarsest differ in nothing but their pixel spacing."""
    by_level: dict[tuple[object, ...], list[Instance]] = defaultdict(list)
    for scan in scans:
        halvings = scan.spacing and round(math.log2(scan.spacing / (scans[0].spacing or 1)))
        by_level[scan.size, halvings].append(scan)
    images = [_grids_of_level(instances) for instances in by_level.values()]
    levels = pyramid.stack(images, [instances[0].spacing for instances in by_level.values()])
    icc = ICC_TREATMENT if scans[0].has_icc else None
    return TiledSlide(DICOM, pyramid.without_holes(levels), scans[0].mpp, icc)


def _of_path(scans: Sequence[Instance], path: str) -> list[Instance]:
    shares = (replace(scan, frames=scan.frames[scan.frames["path"] == path]) for scan in scans)
    return [share for share in shares if len(share.frames)]


def _read_if_scan(file: HeaderFile) -> Instance | None:
    with file, file.parsing():
        header = read_header(file)
        identity = identity_of(header)
        if identity is None or identity.format == OTHER_DICOM:
            raise UnreadableError(f"the file is {OTHER_DICOM}")
        return read_instance(file, header) if identity.is_volume else None


def _check_one_region(base: Instance, scans: Sequence[Instance]) -> None:
    """Images at the finest scale that differ in size or place are separate regions."""
    for scan in scans:
        is_finest = scan.size == base.size or (
            scan.mpp and base.mpp and math.isclose(scan.mpp, base.mpp, rel_tol=0.02)
        )
        is_elsewhere = scan.size != base.size or math.dist(scan.origin, base.origin) > _SAME_PLACE_MM
        if is_finest and is_elsewhere:
            raise faults.not_read("a DICOM series that holds several scanned regions")


def _grids_of_level(instances: Sequence[Instance]) -> list[TileGrid]:
    """A grid for each file that holds tiles of the level. Of the frames at one place, the middle in depth."""
    if len({instance.grid.offsets.shape for instance in instances}) > 1:
        raise faults.not_read("a DICOM level whose files differ in tile size")
    frames = np.concatenate([instance.frames for instance in instances])
    owners = np.repeat(np.arange(len(instances)), [len(instance.frames) for instance in instances])
    order = np.lexsort((frames["depth"], frames["tile"]))
    _, firsts, counts = np.unique(frames["tile"][order], return_index=True, return_counts=True)
    chosen = order[firsts + counts // 2]
    grids = []
    for owner in np.unique(owners[chosen]):
        grid, own = instances[owner].grid, frames[chosen[owners[chosen] == owner]]
        offsets, sizes = np.zeros_like(grid.offsets), np.zeros_like(grid.sizes)
        offsets.flat[own["tile"]], sizes.flat[own["tile"]] = own["offset"], own["size"]
        grids.append(replace(grid, offsets=offsets, sizes=sizes))
    return grids or [instances[0].grid]


def _check_concatenations(instances: Sequence[Instance]) -> None:
    """A level may be cut into several files. One that is missing would read as glass."""
    for whole in {instance.part.whole for instance in instances if instance.part}:
        parts = {instance.part for instance in instances if instance.part and instance.part.whole == whole}
        frames = sum(part.frames for part in parts)
        if any(
            part.first + part.frames > frames or part.of_frames > frames or part.of_files > len(parts)
            for part in parts
        ):
            raise UnreadableError("a file of the DICOM series is missing; copy all of the series")
