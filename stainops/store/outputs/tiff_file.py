"""A TIFF pyramid that stainops wrote: its header, its tiles, a seal, and the CRC-32C of header and tiles."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, cast

import google_crc32c
import numpy as np
import tifffile

from stainops.errors import MissingError
from stainops.formats.header_file import HeaderFile
from stainops.storage import Entry, Location
from stainops.store.layout import Layout
from stainops.store.outputs.tiff_header import TileTable
from stainops.store.shards import CHECKSUM_BYTES, FOREIGN, SEAL_BYTES

_TRAILER_BYTES = SEAL_BYTES + CHECKSUM_BYTES
_READ_BYTES = 32 << 20


@dataclass(frozen=True)
class SealedTiff:
    file: Location
    seal: bytes

    def write(self, header: bytes, tiles: Iterable[bytes]) -> None:
        """In flat memory. The file appears whole or not at all."""

        def sealed() -> Iterator[bytes]:
            checksum = 0
            for stretch in itertools.chain([header], tiles):
                checksum = google_crc32c.extend(checksum, stretch)
                yield stretch
            yield self.seal + checksum.to_bytes(CHECKSUM_BYTES, "little")

        self.file.write_stream(sealed())

    def fault(self, *, quick: bool = False) -> str | None:
        """Why the file is not as it was written. If `quick`, only its end is read."""
        try:
            trailer = self.file.read_tail(_TRAILER_BYTES)
        except MissingError:
            return "it is missing"
        if not trailer.startswith(self.seal):
            return FOREIGN
        if quick:
            return None
        checksum = 0
        for stretch in self.read_from(0):
            checksum = google_crc32c.extend(checksum, stretch)
        return None if checksum == int.from_bytes(trailer[SEAL_BYTES:], "little") else "its checksum is wrong"

    def read_from(self, offset: int) -> Iterator[bytes]:
        """Up to the seal."""
        end = self._entry().size - _TRAILER_BYTES
        for start in range(offset, end, _READ_BYTES):
            yield self.file.read_range(start, min(start + _READ_BYTES, end))

    def read_header(self, layout: Layout) -> tuple[int, list[TileTable]]:
        """Its length, and the tables that it was made from."""
        with tifffile.TiffFile(cast(IO[bytes], HeaderFile(self._entry()))) as tiff:
            pages = [page.aspage() for page in tiff.pages]
            end = max(tag.valueoffset + tag.valuebytecount for page in pages for tag in page.tags)
            length = end + end % 2
            shapes = (layout.kept_at(level).shape for level in range(layout.levels))
            return length, [
                TileTable(
                    np.reshape(page.dataoffsets, shape) - length, np.reshape(page.databytecounts, shape)
                )
                for page, shape in zip(pages, shapes, strict=True)
            ]

    def _entry(self) -> Entry:
        if (entry := self.file.entry()) is None:
            raise MissingError(f"{self.file} does not exist")
        return entry
