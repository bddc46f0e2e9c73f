"""Opening of a DICOM slide, which is a series of files called instances.

An instance holds a level, a part of one, or a label or overview. wsidicom finds each instance's frames and
their positions. The instances are then grouped into levels, and their frames are read as the tiles of a
`TileGrid`.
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
from stainops.formats.codecs import ColourSpace, Samples, in_rgb_order
from stainops.formats.dicom.recognition import identity_of, read_header
from stainops.formats.header_file import HeaderFile
from stainops.formats.limits import plausible_mpp
from stainops.formats.recognition import DICOM, OTHER_DICOM
from stainops.formats.slide import Slide
from stainops.formats.tiff.pyramid import build_pyramid
from stainops.formats.tiles import ChannelSlide, TiledSlide, TileGrid

_GREYS = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
_FRAME = np.dtype(
    [("path", object), ("tile", np.int64), ("depth", np.float64), ("offset", np.int64), ("size", np.int64)]
)
_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_ICC_PROFILE_TAG = b"\x28\x00\x00\x20"
_NO_PATH = UPath("memory://slide")  # Given a local path, wsidicom would open the file itself.
_WORKING_BYTES = 32  # The most demanding codec needs this much memory per pixel.
_SAME_PLACE_MM = 0.05


class _ConcatenationPart(NamedTuple):
    """One file's part of a concatenation, a level split over files. Totals that are not stated are 0."""

    concatenation: str
    first_frame: int
    frame_count: int
    total_frames: int
    total_files: int


@dataclass(frozen=True)
class _Instance:
    """The geometry and the frames of one DICOM file."""

    grid: TileGrid
    """The image's tile grid, still empty because other files may hold other focal planes."""
    frames: NDArray[Any]
    """A `_FRAME` record per frame. `path` is its optical path, and `tile` its row-major index in the grid."""
    is_grey: bool
    spacing: float
    """The stated width of a pixel in mm, plausible or not, or 0 if none is stated."""
    mpp: float | None
    origin: tuple[float, float]
    """The (x, y) of the image on the physical slide, in mm."""
    has_icc: bool
    part: _ConcatenationPart | None

    @property
    def size(self) -> tuple[int, int]:
        return self.grid.width, self.grid.height


def open_dicom(files: Sequence[HeaderFile]) -> Slide:
    """Return the slide held by the files of one DICOM series, ignoring its labels and overviews."""
    instances = list(filter(None, files[0].entry.location.each(_read_if_volume, files)))
    if not instances:
        raise faults.missing_scan()
    instances.sort(key=lambda instance: (instance.size, -instance.spacing), reverse=True)
    _check_one_region(instances)
    _check_concatenations(instances)
    if not any(instance.is_grey for instance in instances):
        return _slide_of(instances)
    paths = sorted({path for instance in instances for path in np.unique(instance.frames["path"])})
    if len(paths) != 3 or not all(instance.is_grey for instance in instances):
        raise faults.greyscale() if len(paths) == 1 else faults.fluorescence()
    channels = [_select_optical_path(instances, path) for path in in_rgb_order(paths, paths)]
    return ChannelSlide([_slide_of(channel) for channel in channels])


def _check_one_region(instances: Sequence[_Instance]) -> None:
    """Raise if instances at the scale of the first differ in size or position, as separate regions do."""
    base = instances[0]
    for instance in instances:
        is_same_size = instance.size == base.size
        is_same_scale = instance.mpp and base.mpp and math.isclose(instance.mpp, base.mpp, rel_tol=0.02)
        is_elsewhere = math.dist(instance.origin, base.origin) > _SAME_PLACE_MM
        if (is_same_size and is_elsewhere) or (is_same_scale and not is_same_size):
            raise faults.unsupported_format("a DICOM series that holds several scanned regions")


def _check_concatenations(instances: Sequence[_Instance]) -> None:
    """Raise if a level that is split over several files lacks one, whose area would be read as glass."""
    all_parts = {instance.part for instance in instances if instance.part}
    for concatenation in {part.concatenation for part in all_parts}:
        parts = [part for part in all_parts if part.concatenation == concatenation]
        needed_frames = max(max(part.first_frame + part.frame_count, part.total_frames) for part in parts)
        needed_files = max(part.total_files for part in parts)
        if sum(part.frame_count for part in parts) < needed_frames or len(parts) < needed_files:
            raise UnreadableError("a file of the DICOM series is missing; copy all of the series")


def _select_optical_path(instances: Sequence[_Instance], path: str) -> list[_Instance]:
    """Return the instances that have frames of one optical path, each with only those frames."""
    selected = [replace(item, frames=item.frames[item.frames["path"] == path]) for item in instances]
    return [instance for instance in selected if len(instance.frames)]


def _slide_of(instances: Sequence[_Instance]) -> TiledSlide:
    """Group instances, sorted finest first, into levels and return them as a slide.

    Grouping uses the pixel spacing as well as the size, because Philips pads every level to whole tiles,
    which gives the coarsest levels the same size.
    """
    by_level: dict[tuple[object, ...], list[_Instance]] = defaultdict(list)
    for instance in instances:
        halvings = instance.spacing and round(math.log2(instance.spacing / (instances[0].spacing or 1)))
        by_level[instance.size, halvings].append(instance)
    images = [_grids_of_level(level) for level in by_level.values()]
    pyramid = build_pyramid(images, [level[0].spacing for level in by_level.values()])
    return TiledSlide(DICOM, pyramid, instances[0].mpp, instances[0].has_icc)


def _grids_of_level(instances: Sequence[_Instance]) -> list[TileGrid]:
    """Return a grid for each file that holds tiles of a level, using each tile's middle focal plane."""
    if len({instance.grid.offsets.shape for instance in instances}) > 1:
        raise faults.unsupported_format("a DICOM level whose files differ in tile size")
    frames = np.concatenate([instance.frames for instance in instances])
    owners = np.repeat(np.arange(len(instances)), [len(instance.frames) for instance in instances])
    order = np.lexsort((frames["depth"], frames["tile"]))
    _, firsts, counts = np.unique(frames["tile"][order], return_index=True, return_counts=True)
    chosen = order[firsts + counts // 2]
    grids = []
    for owner in np.unique(owners[chosen]):
        grid, owned = instances[owner].grid, frames[chosen[owners[chosen] == owner]]
        offsets, sizes = np.zeros_like(grid.offsets), np.zeros_like(grid.sizes)
        offsets.flat[owned["tile"]], sizes.flat[owned["tile"]] = owned["offset"], owned["size"]
        grids.append(replace(grid, offsets=offsets, sizes=sizes))
    return grids or [instances[0].grid]


def _read_if_volume(file: HeaderFile) -> _Instance | None:
    """Return the instance in a file, or None if it is a label, overview or thumbnail."""
    with file, file.translate_errors():
        header = read_header(file)
        identity = identity_of(header)
        if identity is None or identity.format == OTHER_DICOM:
            raise UnreadableError(f"the file is {OTHER_DICOM}")
        return _read_instance(file, header) if identity.is_volume else None


def _read_instance(file: HeaderFile, header: Dataset) -> _Instance:
    """Return the instance in a file, which must still be at the position where `read_header` stopped."""
    # Searching for the tag avoids wsidicom, which would fetch the whole profile.
    has_icc = _ICC_PROFILE_TAG in file.read_at(file.tell(), 4096)
    try:
        reader = WsiDicomReader(WsiDicomReadIO(file, _NO_PATH))
    except WsiDicomNotSupportedError:
        raise faults.unsupported_format("DICOM with this compression or kind of pixel") from None
    dataset = reader.dataset
    is_grey = dataset.samples_per_pixel == 1
    if is_grey and header.BitsAllocated != 8:
        raise faults.fluorescence()
    grid = _empty_grid(file, header, reader)
    limits.check_tile_count(dataset.frame_count)
    frames = _frames(reader, grid)
    spacing = dataset.pixel_spacing
    origin = next(iter(dataset.total_pixel_matrix_origin), Dataset())
    x, y = (float(origin.get(f"{axis}OffsetInSlideCoordinateSystem") or 0) for axis in "XY")
    return _Instance(
        grid,
        frames,
        is_grey,
        spacing=spacing.width if spacing else 0,
        mpp=plausible_mpp(spacing.width * 1000, spacing.height * 1000) if spacing else None,
        origin=(x, y),
        has_icc=has_icc,
        part=_concatenation_part(header, dataset, grid),
    )


def _empty_grid(file: HeaderFile, header: Dataset, reader: WsiDicomReader) -> TileGrid:
    tile = reader.dataset.tile_size
    width, height = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
    limits.check_dimensions(width, height)
    pixel_bytes = 6 if reader.transfer_syntax in _JPEG else _WORKING_BYTES
    limits.check_tile(tile.width, tile.height, tile.area * pixel_bytes)
    rows, columns = -(-height // tile.height), -(-width // tile.width)
    limits.check_tile_count(rows * columns)
    no_tiles = np.zeros((rows, columns, 1), np.int64)
    return TileGrid(file.entry, width, height, tile.width, tile.height, no_tiles, no_tiles, *_decoder(reader))


def _decoder(reader: WsiDicomReader) -> tuple[Callable[[memoryview], Samples], ColourSpace]:
    """Return a function that decodes one frame, and the colour space of its result."""
    syntax, tile = reader.transfer_syntax, reader.dataset.tile_size
    model = reader.dataset.photometric_interpretation
    shape = tile.height, tile.width
    if reader.dataset.samples_per_pixel == 1:
        decode_grey = Decoder.create(syntax, 1, 8, tile, model).decode if syntax.is_encapsulated else bytes
        greys = ColourSpace("palette", palette=_GREYS)
        return lambda stream: np.frombuffer(decode_grey(bytes(stream)), np.uint8).reshape(*shape, 1), greys
    if syntax in _JPEG:
        return partial(codecs.decode_jpeg, max_shape=shape, is_rgb=model == "RGB"), ColourSpace()
    if syntax in uid.JPEG2000TransferSyntaxes:
        return partial(_decode_jpeg2000, shape=shape, model=model), ColourSpace()
    if not syntax.is_encapsulated and model in ("RGB", "YBR_FULL"):
        colours = ColourSpace("rgb" if model == "RGB" else "ycbcr")
        return lambda stream: np.frombuffer(stream, np.uint8).reshape(*shape, 3), colours
    if model != "RGB":
        raise faults.unsupported_format("DICOM with this compression or kind of pixel")
    decoder = Decoder.create(syntax, 3, 8, tile, model)
    return lambda stream: decoder.decode(bytes(stream)), ColourSpace()


def _decode_jpeg2000(stream: memoryview, shape: tuple[int, int], model: str, half: bool = False) -> Samples:
    """Decode a JPEG 2000 frame whose photometric interpretation is `model`.

    Converters label Aperio's YCbCr tiles YBR_ICT although their streams declare no such transform, so the
    stream is checked.
    """
    is_mislabelled = model == "YBR_ICT" and not codecs.has_colour_transform(stream)
    return codecs.decode_jpeg2000(stream, shape, model.startswith("YBR_FULL") or is_mislabelled, half)


def _frames(reader: WsiDicomReader, grid: TileGrid) -> NDArray[Any]:
    """Return a `_FRAME` record for each of an instance's frames that belongs to the image."""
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
        positions = dataset.frame_positions
        row, down = np.divmod(positions.rows - 1, grid.tile_height)
        column, across = np.divmod(positions.columns - 1, grid.tile_width)
        if down.any() or across.any():
            raise faults.unsupported_format("DICOM whose tiles overlap or lie off the grid")
        frames["tile"] = row * columns + column
        frames["depth"] = dataset.z_offset if positions.z_offsets is None else positions.z_offsets
        wanted = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        frame_paths = positions.optical_path_identifiers
        frames["path"] = paths[0] if frame_paths is None else frame_paths
        paths = np.unique(frames["path"])
    frames["offset"], frames["size"] = np.array(list(reader.frame_index), np.int64).T
    if (frames["offset"] + frames["size"]).max() > grid.file.size:
        raise faults.truncated()
    if dataset.samples_per_pixel > 1:  # In colour, one optical path holds the whole image.
        wanted &= frames["path"] == paths[0]
    return frames[wanted]


def _concatenation_part(header: Dataset, dataset: WsiDataset, grid: TileGrid) -> _ConcatenationPart | None:
    if dataset.uids.concatenation is None:
        return None
    is_full = dataset.tile_type == TileType.FULL
    total_frames = grid.offsets.size * dataset.number_of_focal_planes if is_full else 0
    total_files = int(header.get("InConcatenationTotalNumber") or 0)
    return _ConcatenationPart(
        str(dataset.uids.concatenation), dataset.frame_offset, dataset.frame_count, total_frames, total_files
    )
