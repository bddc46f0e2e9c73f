"""A first walk through a TIFF file's directories, ahead of tifffile.

tifffile reads each value in turn, and steps over those that a truncated file has lost. This walk fetches
them all in one round trip, and stops at the first that is not there.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from tifffile import TIFF, TiffFormat

from stainops.errors import UnreadableError
from stainops.formats import faults, limits
from stainops.formats.header_file import HeaderFile

_DESCRIPTION = 270
_SUB_DIRECTORIES = 330
_NDPI_MARK = 65420
_TILE_TABLES = {273, 279, 324, 325, 65426, 65432}
_SMALL_VALUE = 64 << 10  # a larger one, such as an ICC profile, is read only if it turns out to be needed
_AROUND = 8 << 10  # writers put a directory's values just before or just after it
_CLASSIC_LIMIT = 1 << 32
_VALUE_BYTES = {kind: struct.calcsize(f"<{format}") for kind, format in TIFF.DATA_FORMATS.items()}


class _Tag(NamedTuple):
    code: int
    values: int
    size: int
    field: bytes
    """The values themselves, if they fit."""
    offset: int
    """Of the values, if they do not."""


def check_and_fetch(file: HeaderFile) -> bool:
    """Raise if the file is cut short or its directories are damaged. Return whether it is NDPI."""
    flavour, first = _flavour(file)
    needed = []
    for tag in _all_tags(file, flavour, first):
        if tag.code in _TILE_TABLES:
            limits.check_tile_count(tag.values)
        if tag.size > flavour.tagoffsetthreshold:
            if tag.offset + tag.size > file.size:
                raise faults.truncated()
            if tag.code in _TILE_TABLES or tag.code == _DESCRIPTION or tag.size < _SMALL_VALUE:
                needed.append((tag.offset, tag.offset + tag.size))
    file.fetch(needed)
    return flavour.is_ndpi


def _all_tags(file: HeaderFile, flavour: TiffFormat, first: int) -> Iterator[_Tag]:
    """Directories that are known at the same time, as the levels of an OME-TIFF are, come together."""
    pending, seen = {first}, set()
    while pending:
        seen |= pending
        if len(seen) > limits.MAX_IMAGES:
            raise UnreadableError(f"the file holds over {limits.MAX_IMAGES:,} images, which is the limit")
        file.fetch((offset - _AROUND, offset + _AROUND) for offset in pending)
        following = set()
        for offset in pending:
            tags, after = _directory(file, flavour, offset)
            yield from tags
            following.add(after)
            for tag in tags:
                if tag.code == _SUB_DIRECTORIES and tag.values:
                    is_apart = tag.size > flavour.tagoffsetthreshold
                    content = file.at(tag.offset, tag.size) if is_apart else tag.field
                    kind = "Q" if tag.size == 8 * tag.values else "I"
                    following.update(struct.unpack_from(f"{flavour.byteorder}{tag.values}{kind}", content))
        pending = following - seen - {0}


def _flavour(file: HeaderFile) -> tuple[TiffFormat, int]:
    """The flavour of TIFF, and the offset of the first directory."""
    head = file.exactly(0, 16)
    is_little = head.startswith(b"II")
    if 43 in head[2:4]:
        flavour = TIFF.BIG_LE if is_little else TIFF.BIG_BE
        return flavour, struct.unpack_from(flavour.offsetformat, head, 8)[0]
    # NDPI passes for classic TIFF, but has 64-bit offsets.
    (first,) = struct.unpack_from("<Q", head, 4)
    if is_little and first < file.size:
        file.fetch([(first - _AROUND, first + _AROUND)])
        if any(tag.code == _NDPI_MARK for tag in _directory(file, TIFF.CLASSIC_LE, first)[0]):
            return TIFF.NDPI_LE, first
    if file.size > _CLASSIC_LIMIT:
        raise faults.damaged("it is over 4 GiB, which its kind of TIFF cannot address")
    flavour = TIFF.CLASSIC_LE if is_little else TIFF.CLASSIC_BE
    return flavour, struct.unpack_from(flavour.offsetformat, head, 4)[0]


def _directory(file: HeaderFile, flavour: TiffFormat, offset: int) -> tuple[list[_Tag], int]:
    """A directory's tags, and the offset of the next."""
    if offset == 0:  # the writer never came back to fill it in
        raise faults.truncated()
    (count,) = struct.unpack(flavour.tagnoformat, file.exactly(offset, flavour.tagnosize))
    if not 0 < count <= 4096:
        raise faults.damaged("its list of images points at something else")
    start, size = offset + flavour.tagnosize, count * flavour.tagsize
    table = file.exactly(start, size + flavour.offsetsize)
    high_bytes = file.at(start + len(table), 4 * count) if flavour.is_ndpi else b""

    entry = flavour.byteorder + ("HHQ8s" if flavour.is_bigtiff else "HHI4s")
    tags = []
    for number, (code, kind, values, field) in enumerate(struct.iter_unpack(entry, table[:size])):
        field += high_bytes[4 * number : 4 * number + 4]
        (target,) = struct.unpack_from(flavour.offsetformat, field.ljust(8, b"\0"))
        tags.append(_Tag(code, values, values * _VALUE_BYTES.get(kind, 0), field, target))
    return tags, struct.unpack_from(flavour.offsetformat, table, size)[0]
