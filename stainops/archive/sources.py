"""The source of a slide: the files that its pixels are read from.

Whole-slide files and pre-cut patches are both a `SlideSource`, so the rest of stainops can list, compare and
open a slide without knowing which it has. `patches.PatchSource` overrides what differs for patches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from stainops.archive.identity import Content
from stainops.archive.names import escape_undecodable
from stainops.digests import digest
from stainops.formats.slide import Slide
from stainops.slides.opening import open_slide
from stainops.storage import Entry, Location


@dataclass(frozen=True, slots=True)
class SlideSource:
    """One slide's files, as they were when they were listed."""

    id: str
    """The slide's path under SOURCE. An output may be named after it only if there is no `fault`."""
    files: tuple[Entry, ...] = ()
    """The slide's one file, its DICOM levels, or its main file and parts. The first gives the ID."""
    fault: str | None = None
    """The reason why the slide cannot be processed, if the listing already shows one."""
    file_list: bytes | None = None
    """A Parquet table that replaces `files` if they are too many for a record. The ledger keeps it."""

    @property
    def location(self) -> Location:
        """The location of the file that gives the slide its ID."""
        return self.files[0].location

    @property
    def url(self) -> str:
        """The URL of the slide's main file, escaped so that it can be stored as UTF-8."""
        return escape_undecodable(self.location.url)

    @property
    def endpoint(self) -> str | None:
        return self.location.endpoint

    @property
    def size(self) -> int:
        """The number of bytes in all of the slide's files."""
        return sum(file.size for file in self.files)

    @property
    def version(self) -> str:
        """A text that changes whenever one of the files is changed, added or removed."""
        if len(self.files) == 1:
            return self.files[0].version
        return digest(" ".join(sorted(file.version for file in self.files)))

    @property
    def placement(self) -> str | None:
        """A digest that changes when a file is renamed, or is replaced by another of the same version."""
        return digest(" ".join(sorted(f"{file.location.name} {file.ctime}" for file in self.files)))

    def keeping(self, keeps: Callable[[str], bool]) -> Self:
        """Return this source without the columns of its list of patches whose headings `keeps` refuses."""
        return self

    def facts_digest(self) -> str | None:
        """Return a digest of the labels and other cells of the slide's patches, or None if it has none."""
        return None

    def content(self) -> Content:
        """Read enough of the files to recognise them under another name."""
        return Content.of_files(self.files)

    def open(self, mpp: float | None = None) -> Slide:
        """Open the slide. `mpp` overrides the scale that its files state."""
        return open_slide(self.files, mpp)
