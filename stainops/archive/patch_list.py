"""One slide's patches: their files as the listing showed them, and what the table says of each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

import pyarrow as pa

from stainops.archive.content import Content, digest, sampled
from stainops.errors import MissingError, RejectedError, UnreadableError
from stainops.formats.mosaic import Mosaic, MosaicSlide
from stainops.formats.slide import Box, Slide
from stainops.slides.opening import open_slide
from stainops.stains.density import RGB
from stainops.storage import Entry, Location
from stainops.storage.parquet import open_parquet, parquet_bytes

T = TypeVar("T")
R = TypeVar("R")

OTHER = "table:"  # comes before the heading of each of the table's other columns
MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class PatchList:
    """It is kept compressed: a run holds one for each slide, and a slide may have 100,000 patches."""

    root: Location
    """SOURCE."""
    parquet: bytes
    """A row for each patch, sorted by path: its `patch`, `bytes`, `version`, `label` and other columns."""

    @classmethod
    def of(cls, root: Location, patches: pa.Table) -> Self:
        return cls(root, parquet_bytes(patches))

    def table(self) -> pa.Table:
        return open_parquet(self.parquet).read(use_threads=False)

    def facts(self) -> pa.Table:
        """All that can change while the pixels stay: the paths, the labels and the other columns."""
        return self.table().drop_columns(["bytes", "version"])

    def digest_of_facts(self) -> str:
        return digest_of(self.facts())

    def content(self) -> Content:
        """The patches' lengths serve as a slide's tile table does. A bucket is asked for no checksums."""
        patches = self.table()
        files = [self._entry(patches, number) for number in range(len(patches))]
        checksums = (file.checksum() if self.root.is_local else file.version for file in files)
        return Content(
            source_size=sum(file.size for file in files),
            source_digest=sampled(max(files, key=lambda file: file.size)),
            source_tiles=digest_of(patches.select(["bytes"])),
            source_checksum=f"patches-{self.root.protocol}:{digest(repr(list(checksums)))}",
        )

    def open(self, mpp: float | None = None, mosaic: Mosaic | None = None) -> Slide:
        """Unless the `mosaic` is known, the first patch gives the size of all, and their scale."""
        patches = self.table().select(["patch", "bytes", "version"])
        if mosaic is None:
            first, own_mpp = _read(self._entry(patches, 0))
            mosaic, mpp = Mosaic.of(len(patches), first.shape[1], first.shape[0]), mpp or own_mpp

        def read(number: int) -> RGB:
            rgb, _ = _read(file := self._entry(patches, number))
            if rgb.shape[:2] != (mosaic.height, mosaic.width):
                raise UnreadableError(
                    f"its patches must be of one size, but {file.location} has {rgb.shape[1]} x "
                    f"{rgb.shape[0]} pixels and {patches['patch'][0]} has {mosaic.width} x {mosaic.height}; "
                    "take the odd ones out of the table"
                )
            return rgb

        return MosaicSlide(mosaic, lambda numbers: self.root.each(read, numbers), mpp)

    def _entry(self, patches: pa.Table, number: int) -> Entry:
        path, size, version = (patches[name][number].as_py() for name in ("patch", "bytes", "version"))
        return Entry(self.root / path, size, version)


def digest_of(columns: pa.Table) -> str:
    return digest(repr([(name, digest(repr(columns[name].to_pylist()))) for name in columns.column_names]))


@dataclass(frozen=True)
class _Fetched(Location):
    """A file that has been read whole, so that the readers of slides make no more requests for it."""

    content: bytes = b""

    def read_range(self, start: int, stop: int) -> bytes:
        return self.content[start:stop]

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(map(function, items))


def _read(file: Entry) -> tuple[RGB, float | None]:
    """A patch's pixels and scale, from one request."""
    place = file.location
    if file.size > MAX_FILE_BYTES:
        raise UnreadableError(f"{place} is too large for a patch, at over {MAX_FILE_BYTES >> 20} MiB")
    try:
        content = place.read()
    except MissingError:
        raise UnreadableError(f"the patch {place} is gone; run again") from None
    now = place.entry() if place.is_local else file
    if len(content) != file.size or not now or now.version != file.version:
        raise UnreadableError(f"the patch {place} has changed since it was listed; run again")
    try:
        image = open_slide([Entry(_Fetched(place.protocol, place.path, content=content), file.size, "")])
        return image.read(0, Box(0, 0, image.width, image.height)), image.mpp
    except (UnreadableError, RejectedError) as error:
        raise UnreadableError(f"the patch {place}: {error}") from None
