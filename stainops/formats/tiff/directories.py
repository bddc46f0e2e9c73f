"""A check of a TIFF file's directories (IFDs) that runs before tifffile parses them.

tifffile reads tag values one at a time, and skips those that a truncated file has lost. This check fetches
them all in one round trip, and raises at the first that is missing.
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
_SMALL_VALUE = 64 << 10  # A larger value, such as an ICC profile, is fetched only on demand.
_MARGIN_BYTES = 8 << 10  # Writers put a directory's values just before or just after it.
_CLASSIC_LIMIT = 1 << 32
_VALUE_BYTES = {kind: struct.calcsize(f"<{format}") for kind, format in TIFF.DATA_FORMATS.items()}


class _Tag(NamedTuple):
    """One entry of a TIFF directory, with its number of values and their total size in bytes."""

    code: int
    values: int
    size: int
    inline_value: bytes
    """The bytes of the values, if they fit in the entry."""
    offset: int
    """The position of the values in the file, if they do not fit in the entry."""


def check_and_fetch(file: HeaderFile) -> bool:
    """Load the tag values into the file's cache, and return whether the file is NDPI.

    Raises `UnreadableError` if the file is truncated or its directories are damaged.
    """
    variant, first = _read_file_header(file)
    needed = []
    for tag in _all_tags(file, variant, first):
        if tag.code in _TILE_TABLES:
            limits.check_tile_count(tag.values)
        if tag.size > variant.tagoffsetthreshold:
            if tag.offset + tag.size > file.size:
                raise faults.truncated()
            if tag.code in _TILE_TABLES or tag.code == _DESCRIPTION or tag.size < _SMALL_VALUE:
                needed.append((tag.offset, tag.offset + tag.size))
    file.fetch(needed)
    return variant.is_ndpi


def _all_tags(file: HeaderFile, variant: TiffFormat, first: int) -> Iterator[_Tag]:
    """Yield the tags of every directory, including SubIFDs.

    Directories whose offsets are known at the same time, such as an OME-TIFF's levels, are fetched together.
    """
    pending, seen = {first}, set()
    while pending:
        seen |= pending
        if len(seen) > limits.MAX_IMAGES:
            raise UnreadableError(f"the file holds over {limits.MAX_IMAGES:,} images, which is the limit")
        file.fetch((offset - _MARGIN_BYTES, offset + _MARGIN_BYTES) for offset in pending)
        following = set()
        for offset in pending:
            tags, next_offset = _read_directory(file, variant, offset)
            yield from tags
            following.add(next_offset)
            for tag in tags:
                if tag.code == _SUB_DIRECTORIES and tag.values:
                    is_out_of_line = tag.size > variant.tagoffsetthreshold
                    content = file.read_at(tag.offset, tag.size) if is_out_of_line else tag.inline_value
                    kind = "Q" if tag.size == 8 * tag.values else "I"
                    following.update(struct.unpack_from(f"{variant.byteorder}{tag.values}{kind}", content))
        pending = following - seen - {0}


def _read_file_header(file: HeaderFile) -> tuple[TiffFormat, int]:
    """Return the file's variant of TIFF (classic, BigTIFF or NDPI) and the offset of its first directory."""
    head = file.read_exactly(0, 16)
    is_little = head.startswith(b"II")
    if 43 in head[2:4]:
        variant = TIFF.BIG_LE if is_little else TIFF.BIG_BE
        return variant, struct.unpack_from(variant.offsetformat, head, 8)[0]
    # NDPI looks like classic TIFF, but has 64-bit offsets.
    (first,) = struct.unpack_from("<Q", head, 4)
    if is_little and first < file.size:
        file.fetch([(first - _MARGIN_BYTES, first + _MARGIN_BYTES)])
        if any(tag.code == _NDPI_MARK for tag in _read_directory(file, TIFF.CLASSIC_LE, first)[0]):
            return TIFF.NDPI_LE, first
    if file.size > _CLASSIC_LIMIT:
        raise faults.damaged("it is over 4 GiB, which its kind of TIFF cannot address")
    variant = TIFF.CLASSIC_LE if is_little else TIFF.CLASSIC_BE
    return variant, struct.unpack_from(variant.offsetformat, head, 4)[0]


def _read_directory(file: HeaderFile, variant: TiffFormat, offset: int) -> tuple[list[_Tag], int]:
    """Return a directory's tags and the offset of the next directory, which is 0 after the last."""
    if offset == 0:  # The writer stopped before it filled in the offset.
        raise faults.truncated()
    (count,) = struct.unpack(variant.tagnoformat, file.read_exactly(offset, variant.tagnosize))
    if not 0 < count <= 4096:
        raise faults.damaged("one of its image directories is invalid")
    start, size = offset + variant.tagnosize, count * variant.tagsize
    table = file.read_exactly(start, size + variant.offsetsize)
    high_bytes = file.read_at(start + len(table), 4 * count) if variant.is_ndpi else b""

    entry = variant.byteorder + ("HHQ8s" if variant.is_bigtiff else "HHI4s")
    tags = []
    for number, (code, kind, values, inline_value) in enumerate(struct.iter_unpack(entry, table[:size])):
        inline_value += high_bytes[4 * number : 4 * number + 4]
        (target,) = struct.unpack_from(variant.offsetformat, inline_value.ljust(8, b"\0"))
        tags.append(_Tag(code, values, values * _VALUE_BYTES.get(kind, 0), inline_value, target))
    return tags, struct.unpack_from(variant.offsetformat, table, size)[0]
