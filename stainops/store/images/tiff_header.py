"""The header of a BigTIFF pyramid: everything in the file that comes before the tiles.

OpenSlide looks for the levels in the main chain of directories, and Bio-Formats, in an OME-TIFF, among the
first directory's SubIFDs. So each coarser level has a directory in both places, pointing to the same tiles.
tifffile cannot write that, nor tiles that share their bytes, nor to a stream that cannot seek.
"""

import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tifffile import COMPRESSION, DATATYPE, FILETYPE, PHOTOMETRIC, PLANARCONFIG, RESUNIT, TIFF

from stainops.store.layout import CHUNK, Layout, chunk_grid

SUBSAMPLING = (2, 2)
_PREAMBLE = struct.pack("<2sHHHQ", b"II", 43, 8, 0, 16)
_ENTRY, _WORD = struct.Struct("<HHQ8s"), struct.Struct("<Q")
_MICRONS_PER_CM = 10_000
_POWER_AT_ONE_MICRON = 10
_POWER_TOLERANCE = 0.2  # Scanners' 20x ranges from about 0.42 to 0.55 µm a pixel.

_OME_XML = (
    '<?xml version="1.0" encoding="UTF-8"?>'
    '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" Creator="stainops">'
    '{instrument}<Image ID="Image:0">{objective}'
    '<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" Interleaved="true" BigEndian="false" '
    'SizeX="{width}" SizeY="{height}" SizeC="3" SizeZ="1" SizeT="1"{scale}>'
    '<Channel ID="Channel:0:0" SamplesPerPixel="3"/><TiffData IFD="0" PlaneCount="1"/>'
    "</Pixels></Image></OME>"
)
_INSTRUMENT = (
    '<Instrument ID="Instrument:0"><Objective ID="Objective:0:0" NominalMagnification="{power:g}"/>'
    "</Instrument>"
)
_OBJECTIVE = '<InstrumentRef ID="Instrument:0"/><ObjectiveSettings ID="Objective:0:0"/>'


class TileTable(NamedTuple):
    """The (rows, columns) byte offsets and lengths of a level's tiles. Offsets start after the header."""

    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]


class _Value(NamedTuple):
    """The value of a TIFF tag: its data type, its number of items, and its bytes."""

    type: DATATYPE
    number: int
    content: bytes


_Directory = dict[str, _Value]  # the values of an image file directory, by tag name


def header(layout: Layout, mpp: float | None, jpeg_tables: bytes, tiles: Sequence[TileTable]) -> bytes:
    """Return the header of a pyramid that has a table in `tiles` for each level."""

    def starting_at(start: int) -> bytes:
        levels = [
            _directory(layout, level, mpp, jpeg_tables, table._replace(offsets=table.offsets + start))
            for level, table in enumerate(tiles)
        ]
        levels[0] |= {"ImageDescription": _text(_ome_xml(layout, mpp)), "Software": _text("stainops")}
        return _pack(levels)

    # The tiles' offsets depend on the header's length, so it is built once just to measure it.
    return starting_at(len(starting_at(0)))


def objective_power(mpp: float) -> float:
    """Return the magnification that a scale is known by, such as 20 for about 0.5 µm per pixel."""
    exact = _POWER_AT_ONE_MICRON / mpp
    usual = _POWER_AT_ONE_MICRON * 2.0 ** round(-math.log2(mpp))
    return usual if abs(exact / usual - 1) <= _POWER_TOLERANCE else float(f"{exact:.2g}")


def _ome_xml(layout: Layout, mpp: float | None) -> str:
    return _OME_XML.format(
        width=layout.width,
        height=layout.height,
        scale=f' PhysicalSizeX="{mpp}" PhysicalSizeY="{mpp}"' if mpp else "",  # OME's default unit is µm.
        instrument=_INSTRUMENT.format(power=objective_power(mpp)) if mpp else "",
        objective=_OBJECTIVE if mpp else "",
    )


def _directory(
    layout: Layout, level: int, mpp: float | None, jpeg_tables: bytes, tiles: TileTable
) -> _Directory:
    # Sizes are rounded down, unlike the layout's. Readers divide them to get a level's downsample, and CLAM
    # would truncate 1.9995 to 1. A last row or column of tiles may then lie outside the level.
    width, height = max(layout.width >> level, 1), max(layout.height >> level, 1)
    rows, columns = chunk_grid(width, height)
    per_unit = _MICRONS_PER_CM / Fraction(mpp * 2**level).limit_denominator(10_000) if mpp else Fraction(1)
    resolution = _numbers(DATATYPE.RATIONAL, [per_unit.as_integer_ratio()])
    return {
        "NewSubfileType": _numbers(DATATYPE.LONG, [FILETYPE.REDUCEDIMAGE if level else 0]),
        "ImageWidth": _numbers(DATATYPE.LONG, [width]),
        "ImageLength": _numbers(DATATYPE.LONG, [height]),
        "BitsPerSample": _shorts(8, 8, 8),
        "SamplesPerPixel": _shorts(3),
        "PlanarConfiguration": _shorts(PLANARCONFIG.CONTIG),
        "PhotometricInterpretation": _shorts(PHOTOMETRIC.YCBCR),
        "YCbCrSubSampling": _shorts(*SUBSAMPLING),
        "ReferenceBlackWhite": _numbers(DATATYPE.RATIONAL, [(n, 1) for n in (0, 255, 128, 255, 128, 255)]),
        "Compression": _shorts(COMPRESSION.JPEG),
        "JPEGTables": _Value(DATATYPE.UNDEFINED, len(jpeg_tables), jpeg_tables),
        "XResolution": resolution,
        "YResolution": resolution,
        "ResolutionUnit": _shorts(RESUNIT.CENTIMETER if mpp else RESUNIT.NONE),
        "TileWidth": _shorts(CHUNK),
        "TileLength": _shorts(CHUNK),
        "TileOffsets": _numbers(DATATYPE.LONG8, tiles.offsets[:rows, :columns].ravel()),
        "TileByteCounts": _numbers(DATATYPE.LONG, tiles.lengths[:rows, :columns].ravel()),
    }


def _pack(levels: Sequence[_Directory]) -> bytes:
    """Serialise the main chain of directories, the SubIFDs, and then the values too long for their entries.

    A long value that several directories share is stored once.
    """
    first, *coarser = levels
    if coarser:
        first = first | {"SubIFDs": _numbers(DATATYPE.IFD8, [0] * len(coarser))}
    directories = [first, *coarser, *coarser]
    sizes = (2 * _WORD.size + _ENTRY.size * len(directory) for directory in directories)
    *positions, end = accumulate(sizes, initial=len(_PREAMBLE))
    if coarser:
        first["SubIFDs"] = _numbers(DATATYPE.IFD8, positions[len(levels) :])

    values = bytearray()
    placed: dict[bytes, int] = {}

    def field(content: bytes) -> bytes:
        if len(content) > _WORD.size and content not in placed:
            placed[content] = end + len(values)
            values.extend(content + bytes(len(content) % 2))  # A value must start at an even offset.
        return _WORD.pack(placed[content]) if content in placed else content

    packed = [_PREAMBLE]
    for number, directory in enumerate(directories):
        entries = sorted((TIFF.TAGS[name], value) for name, value in directory.items())
        packed.append(_WORD.pack(len(entries)))
        packed += (_ENTRY.pack(tag, value.type, value.number, field(value.content)) for tag, value in entries)
        packed.append(_WORD.pack(positions[number + 1] if number < len(coarser) else 0))
    return b"".join([*packed, values])


def _numbers(type: DATATYPE, values: ArrayLike) -> _Value:
    array = np.asarray(values, f"<{TIFF.DATA_FORMATS[type][-1]}")
    return _Value(type, len(array), array.tobytes())


def _shorts(*values: int) -> _Value:
    return _numbers(DATATYPE.SHORT, values)


def _text(text: str) -> _Value:
    return _Value(DATATYPE.ASCII, len(text) + 1, text.encode("ascii") + b"\0")
