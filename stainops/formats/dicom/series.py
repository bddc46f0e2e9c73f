"""One file of a DICOM slide. wsidicom finds its frames and their places; their pixels are read as tiles.

DICOM WSI: a series of files, of which each holds a level, a part of one, or a label or overview.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from upath import UPath
from wsidicom.codec import Decoder
from wsidicom.errors import WsiDicomNotSupportedError
from wsidicom.file.io import WsiDicomReader, WsiDicomReadIO
from wsidicom.instance import TileType, WsiDataset

from stainops.errors import UnreadableError
from stainops.formats import codecs, faults, limits
from stainops.formats.codecs import ICC_TREATMENT, ColourSpace, Samples
from stainops.formats.dicom.recognition import identity_of, read_header
from stainops.formats.header_file import HeaderFile
from stainops.formats.limits import plausible_mpp
from stainops.formats.recognition import DICOM, OTHER_DICOM
from stainops.formats.slide import Slide
from stainops.formats.tiff.scan import stack, without_holes
from stainops.formats.tiles import ChannelSlide, TiledSlide, TileGrid, in_rgb_order

_GREYS = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
_FRAME = np.dtype(
    [("path", object), ("tile", np.int64), ("depth", np.float64), ("offset", np.int64), ("size", np.int64)]
)
_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_ICC_PROFILE = b"\x28\x00\x00\x20"  # its tag
_NO_PATH = UPath("memory://slide")  # given a local path, wsidicom would open it by itself
_WORKING_BYTES = 32  # a pixel, in the hungriest codec


class ConcatenationPart(NamedTuple):
    """A file's share of a concatenation. A total that the file does not state is 0."""

    whole: str
    first: int
    frames: int
    of_frames: int
    of_files: int


@dataclass(frozen=True)
class Instance:
    grid: TileGrid
    """With no tile yet: other files may hold other focal planes."""
    frames: NDArray[Any]
    """`path` is the optical path, and `tile` counts along the rows."""
    is_grey: bool
    spacing: float
    """The stated width of a pixel, however large; 0 if there is none."""
    mpp: float | None
    origin: tuple[float, float]
    """On the glass, in mm."""
    has_icc: bool
    part: ConcatenationPart | None

    @property
    def size(self) -> tuple[int, int]:
        return self.grid.width, self.grid.height


def read_instance(file: HeaderFile, header: Dataset) -> Instance:
    """`file` stands where `read_header` left it, at the optical paths."""
    has_icc = _ICC_PROFILE in file.at(file.tell(), 4096)  # wsidicom could tell only by fetching all of it
    try:
        reader = WsiDicomReader(WsiDicomReadIO(file, _NO_PATH))
    except WsiDicomNotSupportedError:
        raise faults.not_read("DICOM with this compression or kind of pixel") from None
    dataset = reader.dataset
    is_grey = dataset.samples_per_pixel == 1
    if is_grey and header.BitsAllocated != 8:
        raise faults.fluorescence()
    grid = _empty_grid(file, header, reader)
    limits.check_tile_count(dataset.frame_count)
    frames = _frames(reader, grid)
    spacing = dataset.pixel_spacing
    origin = next(iter(dataset.total_pixel_matrix_origin), Dataset())
    return Instance(
        grid,
        frames,
        is_grey,
        spacing=spacing.width if spacing else 0,
        mpp=plausible_mpp(spacing.width * 1000, spacing.height * 1000) if spacing else None,
        origin=(
            float(origin.get("XOffsetInSlideCoordinateSystem") or 0),
            float(origin.get("YOffsetInSlideCoordinateSystem") or 0),
        ),
        has_icc=has_icc,
        part=_part(header, dataset, grid),
    )


def _empty_grid(file: HeaderFile, header: Dataset, reader: WsiDicomReader) -> TileGrid:
    tile = reader.dataset.tile_size
    width, height = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
    limits.check_dimensions(width, height)
    limits.check_tile(
        tile.width, tile.height, tile.area * (6 if reader.transfer_syntax in _JPEG else _WORKING_BYTES)
    )
    rows, columns = -(-height // tile.height), -(-width // tile.width)
    limits.check_tile_count(rows * columns)
    nothing = np.zeros((rows, columns, 1), np.int64)
    return TileGrid(file.entry, width, height, tile.width, tile.height, nothing, nothing, *_decoder(reader))


def _decoder(reader: WsiDicomReader) -> tuple[Callable[[memoryview], Samples], ColourSpace]:
    syntax, tile = reader.transfer_syntax, reader.dataset.tile_size
    model = reader.dataset.photometric_interpretation
    shape = tile.height, tile.width
    if reader.dataset.samples_per_pixel == 1:
        grey = Decoder.create(syntax, 1, 8, tile, model).decode if syntax.is_encapsulated else bytes
        greys = ColourSpace("palette", palette=_GREYS)
        return lambda stream: np.frombuffer(grey(bytes(stream)), np.uint8).reshape(*shape, 1), greys
    if syntax in _JPEG:
        return partial(codecs.decode_jpeg, largest=shape, is_rgb=model == "RGB"), ColourSpace()
    if syntax in uid.JPEG2000TransferSyntaxes:
        return partial(_decode_jpeg2000, shape=shape, model=model), ColourSpace()
    if not syntax.is_encapsulated and model in ("RGB", "YBR_FULL"):
        colours = ColourSpace("rgb" if model == "RGB" else "ycbcr")
        return lambda stream: np.frombuffer(stream, np.uint8).reshape(*shape, 3), colours
    if model != "RGB":
        raise faults.not_read("DICOM with this compression or kind of pixel")
    decoder = Decoder.create(syntax, 3, 8, tile, model)
    return lambda stream: decoder.decode(bytes(stream)), ColourSpace()


def _decode_jpeg2000(stream: memoryview, shape: tuple[int, int], model: str) -> Samples:
    """Converters label Aperio's YCbCr tiles YBR_ICT, though their streams name no such transform."""
    is_ycbcr = model.startswith("YBR_FULL") or (
        model == "YBR_ICT" and not codecs.has_colour_transform(stream)
    )
    return codecs.decode_jpeg2000(stream, shape, is_ycbcr)


def _frames(reader: WsiDicomReader, grid: TileGrid) -> NDArray[Any]:
    dataset = reader.dataset
    rows, columns, _ = grid.offsets.shape
    frames = np.zeros(dataset.frame_count, _FRAME)
    paths = np.array(dataset.optical_path_identifiers or ["0"], object)
    if dataset.tile_type == TileType.FULL:
        planes = dataset.number_of_focal_planes
        if dataset.uids.concatenation is None and len(frames) % (rows * columns * planes):
            raise faults.damaged(
                f"its header claims {grid.width:,} x {grid.height:,} pixels, which its frames do not match"
            )
        plane, frames["tile"] = np.divmod(dataset.frame_offset + np.arange(len(frames)), rows * columns)
        frames["depth"] = dataset.z_offset + plane % planes * (dataset.spacing_between_slices or 1e-3) * 1000
        frames["path"] = paths.take(plane // planes, mode="clip")
        wanted = plane < planes * len(paths)
    else:
        places = dataset.frame_positions
        row, down = np.divmod(places.rows - 1, grid.tile_height)
        column, across = np.divmod(places.columns - 1, grid.tile_width)
        if down.any() or across.any():
            raise faults.not_read("DICOM whose tiles overlap or lie off the grid")
        frames["tile"] = row * columns + column
        frames["depth"] = dataset.z_offset if places.z_offsets is None else places.z_offsets
        wanted = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        named = places.optical_path_identifiers
        frames["path"] = paths[0] if named is None else named
        paths = np.unique(frames["path"])
    frames["offset"], frames["size"] = np.array(list(reader.frame_index), np.int64).T
    if (frames["offset"] + frames["size"]).max() > grid.file.size:
        raise faults.truncated()
    if dataset.samples_per_pixel > 1:  # in colour, one optical path is the whole picture
        wanted &= frames["path"] == paths[0]
    return frames[wanted]


def _part(header: Dataset, dataset: WsiDataset, grid: TileGrid) -> ConcatenationPart | None:
    if dataset.uids.concatenation is None:
        return None
    of_frames = (
        grid.offsets.size * dataset.number_of_focal_planes if dataset.tile_type == TileType.FULL else 0
    )
    of_files = int(header.get("InConcatenationTotalNumber") or 0)
    return ConcatenationPart(
        str(dataset.uids.concatenation), dataset.frame_offset, dataset.frame_count, of_frames, of_files
    )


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
    levels = stack(images, [instances[0].spacing for instances in by_level.values()])
    icc = ICC_TREATMENT if scans[0].has_icc else None
    return TiledSlide(DICOM, without_holes(levels), scans[0].mpp, icc)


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
