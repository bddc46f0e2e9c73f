"""One file of a DICOM slide. wsidicom finds its frames and their places; their pixels are read as tiles."""

from collections.abc import Callable
from dataclasses import dataclass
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

from stainops.formats import codecs, faults, limits
from stainops.formats.header_file import HeaderFile
from stainops.formats.resolution import plausible_mpp
from stainops.formats.samples import ColourSpace, Samples
from stainops.formats.tile_grid import TileGrid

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
