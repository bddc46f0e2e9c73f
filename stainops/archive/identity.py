"""What a slide's files hold, in few enough bytes to compare a whole archive.

Which slide this is: its name, where it lies, and what it holds.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from stainops.digests import digest
from stainops.errors import RejectedError, UnreadableError
from stainops.formats.header_file import HeaderFile
from stainops.formats.recognition import DICOM, TIFF, format_of
from stainops.models import Frozen
from stainops.slides.opening import open_slide
from stainops.storage import Entry, Location

_SAMPLES, _SAMPLE_BYTES = 8, 4096
_READ_BYTES = 16 << 20


class Content(Frozen):
    source_size: int = 0
    source_digest: str = ""
    """Of a few samples."""
    source_tiles: str | None = None
    """A digest of the offset and length of every tile, where the tiles are compressed."""
    source_checksum: str | None = None
    """Of every byte, as "kind:value". Stores differ in the kind that they keep."""

    @classmethod
    def of_files(cls, files: Sequence[Entry]) -> Self:
        tiles = _tile_digest(files)
        checksums = files[0].location.each(lambda file: _checksum(file, must_compare=not tiles), files)
        return cls(
            source_size=sum(file.size for file in files),
            source_digest=sampled(max(files, key=lambda file: file.size)),
            source_tiles=tiles,
            source_checksum=_joined(checksums),
        )

    @property
    def covers_whole_file(self) -> bool:
        """Whether more is known than the samples, which are all that format 1 kept."""
        return bool(self.source_tiles or self.source_checksum)

    def has_content_of(self, other: "Content") -> bool:
        """Whether the two agree in all that is known of both."""
        if (self.source_size, self.source_digest) != (other.source_size, other.source_digest):
            return False
        ours, theirs = ((one.source_checksum or "").partition(":") for one in (self, other))
        if ours[0] and ours[0] == theirs[0]:
            return ours == theirs
        return not (self.source_tiles and other.source_tiles) or self.source_tiles == other.source_tiles


def _tile_digest(files: Sequence[Entry]) -> str | None:
    """Other formats have no table that we read, and opening some of them would download them."""
    with suppress(UnreadableError, RejectedError):
        if files[0].size and format_of(HeaderFile(files[0])) in (TIFF, DICOM):
            return open_slide(files).tile_digest()
    return None


def sampled(file: Entry) -> str:
    starts = (file.size * i // _SAMPLES for i in range(_SAMPLES))
    samples = file.location.read_ranges([(start, min(start + _SAMPLE_BYTES, file.size)) for start in starts])
    return digest(b"".join(samples), "sha256")[:32]


def stored_checksum(files: Sequence[Entry]) -> str | None:
    """What a bucket can tell without a read."""
    return _joined(files[0].location.each(Entry.checksum, files))


def _checksum(file: Entry, *, must_compare: bool) -> str | None:
    """The store's own or, where no tile table would show a change, the MD5 that any copy has too."""
    stored = file.checksum()
    if not must_compare or (stored or "").startswith("md5:"):
        return stored
    md5 = hashlib.md5(usedforsecurity=False)
    for start in range(0, file.size, _READ_BYTES):
        md5.update(file.location.read_range(start, min(start + _READ_BYTES, file.size)))
    return f"md5:{md5.hexdigest()}"


def _joined(checksums: Sequence[str | None]) -> str | None:
    if len(checksums) == 1:
        return checksums[0]
    if len(known := sorted(filter(None, checksums))) < len(checksums):
        return None
    kinds = digest(" ".join(checksum.partition(":")[0] for checksum in known))
    return f"files-{kinds}:{digest(' '.join(known))}"


class Identity(Content):
    slide_id: str
    """The path under SOURCE."""
    key: str
    """Follows the slide through renames and moves, and changes when its pixels do."""
    former_ids: tuple[str, ...] = ()
    source: str
    source_endpoint: str | None = None
    source_version: str
    """Size and ETag or modification time: while it stands, the content is not looked at."""
    source_placement: str | None = None
    """A digest of its files' names and, on a disk, of their ctimes. It must stand too."""

    def is_on(self, endpoint: str | None) -> bool:
        """Format 1 did not record the endpoint, so its slides may be on any."""
        return self.source_endpoint == endpoint or not (self.source_endpoint or self.covers_whole_file)

    def is_from(self, source: Location, moved_from: str | None) -> bool:
        """Whether it came from this SOURCE, or from where that used to be."""
        roots = [moved_from, source.url if self.is_on(source.endpoint) else None]
        return f"{self.source}/".startswith(tuple(f"{root.rstrip('/')}/" for root in roots if root))
