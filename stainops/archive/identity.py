"""The identity of a slide: its ID, the place of its source files, and digests of their content.

`Content` describes the files in few enough bytes to compare a whole archive. `Identity` adds the slide's
names and location, and is the base of every stored record.
"""

import hashlib
import re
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
SUPERSEDED_SUFFIX = re.compile(r"~[0-9a-f]{6}$")


class Content(Frozen):
    """The size and digests of a slide's source files, which recognise it under any name."""

    source_size: int = 0
    """The total size of the files in bytes."""
    source_digest: str = ""
    """A digest of a few byte ranges sampled from the largest file."""
    source_tiles: str | None = None
    """A digest of the offset and length of every tile, where the tiles are compressed."""
    source_checksum: str | None = None
    """A checksum of every byte, as "kind:value". Different stores keep different kinds."""

    @classmethod
    def of_files(cls, files: Sequence[Entry]) -> Self:
        """Compute the digests of a slide's files, reading as few bytes as possible."""
        tiles = _tile_digest(files)
        checksums = files[0].location.each(lambda file: _checksum(file, needs_md5=not tiles), files)
        return cls(
            source_size=sum(file.size for file in files),
            source_digest=sample_digest(max(files, key=lambda file: file.size)),
            source_tiles=tiles,
            source_checksum=_combine_checksums(checksums),
        )

    @property
    def covers_whole_file(self) -> bool:
        """Whether there is a tile digest or a checksum, and not only a digest of samples."""
        return bool(self.source_tiles or self.source_checksum)

    def has_content_of(self, other: "Content") -> bool:
        """Return whether the sizes match, and so do the most reliable digests that both have."""
        if (self.source_size, self.source_digest) != (other.source_size, other.source_digest):
            return False
        kind, other_kind = ((content.source_checksum or "").partition(":")[0] for content in (self, other))
        if kind and kind == other_kind:
            return self.source_checksum == other.source_checksum
        return not (self.source_tiles and other.source_tiles) or self.source_tiles == other.source_tiles


class Identity(Content):
    """A slide's names, and the location, version and content of its source files."""

    slide_id: str
    """The slide's path under SOURCE."""
    key: str
    """The identifier that survives renames and moves, and changes when the pixels do."""
    source_key: str
    """The identifier of the source file, under which statements are stored. It also survives a new fit."""
    rescanned: tuple[str, ...] = ()
    """The source keys of the earlier scans of this tissue that the file has replaced, oldest first."""
    superseded: bool = False
    """Whether another slide has taken over this one's file name or patches."""
    former_ids: tuple[str, ...] = ()
    """The IDs that the slide had before it was renamed."""
    source: str
    """The URL of the slide's main file."""
    source_endpoint: str | None = None
    """The URL of the server that holds the source, if one was configured."""
    source_version: str
    """The files' size and ETag or modification time. If it changes, the content is checked again."""
    source_placement: str | None = None
    """A digest of the files' names and local ctimes. If it changes, the content is checked again."""

    @property
    def path(self) -> str:
        """The slide's path under SOURCE. It is the ID, without the suffix that a superseded slide gets."""
        return SUPERSEDED_SUFFIX.sub("", self.slide_id) if self.superseded else self.slide_id

    @property
    def root(self) -> str:
        """The URL of the SOURCE that the slide was listed under."""
        return self.source.removesuffix(self.path)

    def as_superseded(self) -> Self:
        """Return this slide under the ID that it gets if other tissue arrives under its name."""
        return self.replace(slide_id=f"{self.slide_id}~{digest(self.key)[:6]}", superseded=True)

    def is_on(self, endpoint: str | None) -> bool:
        """Return whether the source may be on this endpoint.

        A record with only a digest of samples does not state its endpoint, so it matches any.
        """
        return self.source_endpoint == endpoint or not (self.source_endpoint or self.covers_whole_file)

    def is_from(self, source: Location, moved_from: str | None) -> bool:
        """Return whether the slide was listed under this SOURCE, or under its previous location."""
        roots = [moved_from, source.url if self.is_on(source.endpoint) else None]
        return f"{self.source}/".startswith(tuple(f"{root.rstrip('/')}/" for root in roots if root))


def sample_digest(file: Entry) -> str:
    """Return a digest of a few evenly spaced byte ranges of a file."""
    starts = (file.size * i // _SAMPLES for i in range(_SAMPLES))
    samples = file.location.read_ranges([(start, min(start + _SAMPLE_BYTES, file.size)) for start in starts])
    return digest(b"".join(samples), "sha256")[:32]


def stored_checksum(files: Sequence[Entry]) -> str | None:
    """Return the checksum that storage keeps for these files, or None. No content is read."""
    return _combine_checksums(files[0].location.each(Entry.checksum, files))


def _tile_digest(files: Sequence[Entry]) -> str | None:
    """Return a digest of the tile table of a TIFF or DICOM slide, or None for any other file.

    Other formats have no table that we read, and opening some of them would download them.
    """
    with suppress(UnreadableError, RejectedError):
        if files[0].size and format_of(HeaderFile(files[0])) in (TIFF, DICOM):
            return open_slide(files).tile_digest()
    return None


def _checksum(file: Entry, *, needs_md5: bool) -> str | None:
    """Return the checksum that storage keeps for a file or, if `needs_md5`, its MD5.

    The MD5 is the same for every copy of the file, and is needed where no tile table would show a change. It
    is computed by reading the whole file, unless storage already has it.
    """
    stored = file.checksum()
    if not needs_md5 or (stored or "").startswith("md5:"):
        return stored
    md5 = hashlib.md5(usedforsecurity=False)
    for start in range(0, file.size, _READ_BYTES):
        md5.update(file.location.read_range(start, min(start + _READ_BYTES, file.size)))
    return f"md5:{md5.hexdigest()}"


def _combine_checksums(checksums: Sequence[str | None]) -> str | None:
    """Return one checksum for several files, or None if any of them has none."""
    if len(checksums) == 1:
        return checksums[0]
    if len(known := sorted(filter(None, checksums))) < len(checksums):
        return None
    kinds = digest(" ".join(checksum.partition(":")[0] for checksum in known))
    return f"files-{kinds}:{digest(' '.join(known))}"
