"""The source of a slide that consists of patches.

`list_patches` finds the files of a table of patches under SOURCE, and returns a `PatchSource` for each slide,
which opens the slide's patches as one image. Patches that are large, or of many sizes, are called regions.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.cohort.table import (
    OTHER_COLUMN_PREFIX,
)
from stainops.archive.identity import Content, sample_digest
from stainops.archive.names import escape_path, path_fault
from stainops.archive.sources import SlideSource
from stainops.digests import digest
from stainops.errors import (
    MissingError,
    RejectedError,
    SetupError,
    StorageError,
    UnreadableError,
    counted,
    quote_first,
)
from stainops.formats.slide import Mosaic, MosaicSlide, PatchPart, Slide
from stainops.slides.opening import open_slide
from stainops.stains.density import RGB
from stainops.storage import Entry, Location
from stainops.storage.parquet import open_parquet, parquet_bytes

T = TypeVar("T")
R = TypeVar("R")

_MAX_PATCH_BYTES = 64 << 20  # A larger file is a region, so that no two such are in memory together.
_MAX_FILE_BYTES = 320 << 20  # This allows for 10,000 x 10,000 pixels that are not compressed.
_MAX_PIXELS = 120 * 10**6  # An export holds a whole region in memory.
_MAX_REGIONS = 2000

_LISTING = pa.schema({"nfc": pa.string(), "patch": pa.string(), "bytes": pa.int64(), "version": pa.string()})


@dataclass(frozen=True, kw_only=True)
class PatchSource(SlideSource):
    """The patches of one slide. Its location is SOURCE/ID, although no file need be there.

    `file_list` has a row for each patch, sorted by path, with its `patch`, `bytes`, `version`, `label` and
    other columns. It is kept compressed, because a run holds one for every slide, of up to 100,000 rows.
    """

    root: Location
    """The location of SOURCE, which the patches' paths start from."""
    mosaic: Mosaic | None = None
    """The layout of the patches in one image, if the slide has already been written."""

    @property
    def location(self) -> Location:
        return self.root if path_fault(self.id) else self.root / self.id

    @cached_property
    def size(self) -> int:
        return pc.sum(self._files()["bytes"], min_count=0).as_py()

    @cached_property
    def version(self) -> str:
        return _table_digest(self._files())

    @property
    def placement(self) -> None:
        return None

    def facts(self) -> pa.Table:
        """Return the columns that can change while the pixels stay: paths, labels and other cells."""
        return self._table().drop_columns(["bytes", "version"])

    def paths(self) -> list[str]:
        return self._files()["patch"].to_pylist()

    def other_columns(self) -> list[str]:
        """Return the headings of the columns that have no role."""
        names = open_parquet(self.file_list or b"").schema_arrow.names
        return [
            name.removeprefix(OTHER_COLUMN_PREFIX) for name in names if name.startswith(OTHER_COLUMN_PREFIX)
        ]

    def keeping(self, keeps: Callable[[str], bool]) -> Self:
        unwanted = [OTHER_COLUMN_PREFIX + heading for heading in self.other_columns() if not keeps(heading)]
        return (
            replace(self, file_list=parquet_bytes(self._table().drop_columns(unwanted))) if unwanted else self
        )

    def facts_digest(self) -> str:
        return _table_digest(self.facts())

    def content(self) -> Content:
        """Return digests of the patches, with their file sizes in place of a slide's tile table.

        In a bucket, the listed versions replace the checksums, which would cost a request each.
        """
        if self.fault:
            raise StorageError(self.fault)
        patches = self._files()
        files = [self._entry(patches, number) for number in range(len(patches))]
        checksums = (file.checksum() if self.root.is_local else file.version for file in files)
        return Content(
            source_size=sum(file.size for file in files),
            source_digest=sample_digest(max(files, key=lambda file: file.size)),
            source_tiles=_table_digest(patches.select(["bytes"])),
            source_checksum=f"patches-{self.root.protocol}:{digest(list(checksums))}",
        )

    def open(self, mpp: float | None = None) -> Slide:
        """Open the patches as one image. Unless `mosaic` is known, their headers give layout and scale."""
        patches, mosaic = self._files(), self.mosaic
        if mosaic is None:
            first = _open_header(self._entry(patches, 0))
            mosaic, mpp = self._lay_out(patches, (first.width, first.height)), mpp or first.mpp

        def read(part: PatchPart) -> RGB:
            number, box = part
            file, place = self._entry(patches, number), mosaic.box(number)
            image = _open_region(file) if mosaic.sizes else _open_patch(file)
            if (image.width, image.height) != (place.width, place.height):
                raise UnreadableError(
                    f"{file.location} has {image.width} x {image.height} pixels, unlike its slide's patches "
                    f"of {place.width} x {place.height}; remove the patches of other sizes"
                )
            with _naming_errors(file):
                return image.read(0, box._replace(x=box.x - place.x, y=box.y - place.y))

        if mosaic.sizes:  # Regions are read in turn, because each may take hundreds of megabytes.
            return MosaicSlide(mosaic, lambda parts: list(map(read, parts)), mpp)
        return MosaicSlide(mosaic, lambda parts: self.root.each(read, parts), mpp)

    def _lay_out(self, patches: pa.Table, first_size: tuple[int, int]) -> Mosaic:
        """Return a layout of regions if the files are large or no size has a majority, and else of patches.

        The smallest and the largest file are the likeliest to differ, so the others' headers are read only if
        those do. Among patches, a file of another size fails the slide when it is read.
        """
        sizes, lengths = {0: first_size}, patches["bytes"].to_numpy()

        def read_sizes(numbers: Iterable[int]) -> None:
            unknown = sorted(set(numbers) - sizes.keys())
            headers = self.root.each(_open_header, [self._entry(patches, number) for number in unknown])
            sizes.update((n, (image.width, image.height)) for n, image in zip(unknown, headers, strict=True))

        read_sizes([int(lengths.argmin()), int(lengths.argmax())])
        is_large = lengths.max() > _MAX_PATCH_BYTES
        if is_large and len(patches) > _MAX_REGIONS:
            raise UnreadableError(
                f"{patches['patch'][int(lengths.argmax())]} has over {_MAX_PATCH_BYTES >> 20} MiB, which is "
                f"too much for a slide of over {_MAX_REGIONS:,} patches; remove it, or cut it into parts"
            )
        if is_large or (len(set(sizes.values())) > 1 and len(patches) <= _MAX_REGIONS):
            read_sizes(range(len(patches)))
        commonest, count = Counter(sizes.values()).most_common(1)[0]
        if is_large or (len(sizes) == len(patches) and 2 * count <= len(patches)):
            return Mosaic.of_regions([sizes[number] for number in range(len(patches))])
        return Mosaic.of(len(patches), *commonest)

    def _table(self) -> pa.Table:
        return open_parquet(self.file_list or b"").read(use_threads=False)

    def _files(self) -> pa.Table:
        return self._table().select(["patch", "bytes", "version"])

    def _entry(self, patches: pa.Table, number: int) -> Entry:
        path, size, version = (patches[name][number].as_py() for name in ("patch", "bytes", "version"))
        return Entry(self.root / path, size, version)


def list_patches(source: Location, patches: pa.Table) -> list[SlideSource]:
    """Return the slides that a table with one row for each patch names, sorted by ID.

    Each folder is listed once, so no patch costs a request of its own.
    """
    _require_unique_patches(patches)
    files = _files_in(source, pc.replace_substring_regex(patches["patch"], "/?[^/]*$", "").unique())
    numbers = pc.index_in(patches["patch"], files["nfc"])
    if numbers.null_count == len(patches):
        raise SetupError(
            f"none of the table's patches, such as {patches['patch'][0]}, is under {source}; "
            "give as SOURCE the folder that their paths start from"
        )
    order = pc.sort_indices(patches, [("slide", "ascending"), ("patch", "ascending")]).to_numpy()
    ends = pc.run_end_encode(patches["slide"].take(order).combine_chunks()).run_ends.to_numpy()
    slides = np.split(order, ends[:-1])
    return [_patch_source(source, patches.take(rows), files.take(numbers.take(rows))) for rows in slides]


def _table_digest(columns: pa.Table) -> str:
    """Return a digest of a table's column names and values."""
    return digest([(name, digest(columns[name].to_pylist())) for name in columns.column_names])


@dataclass(frozen=True)
class _InMemoryFile(Location):
    """A file that is already in memory, so that a slide reader makes no more requests for it."""

    content: bytes = b""

    def read_range(self, start: int, stop: int) -> bytes:
        return self.content[start:stop]

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(map(function, items))


@contextmanager
def _naming_errors(file: Entry) -> Iterator[None]:
    """Turn any fault of a patch's file into an `UnreadableError` that names it."""
    try:
        yield
    except MissingError:
        raise UnreadableError(f"the patch {file.location} is gone; run again") from None
    except (UnreadableError, RejectedError) as error:
        raise UnreadableError(f"the patch {file.location}: {error}") from None


def _open_header(file: Entry) -> Slide:
    """Open a patch for its size and scale, without fetching its pixels."""
    with _naming_errors(file):
        image = open_slide([file], header_only=True)
    if file.size > _MAX_FILE_BYTES or image.width * image.height > _MAX_PIXELS:
        raise UnreadableError(
            f"{file.location} is too large for a region, at over {_MAX_FILE_BYTES >> 20} MiB or "
            f"{_MAX_PIXELS // 10**6} megapixels; cut it into parts"
        )
    return image


def _open_patch(file: Entry) -> Slide:
    """Fetch a patch's file in a single request, and open it in memory."""
    location = file.location
    with _naming_errors(file):
        content = location.read()
    current = location.entry() if location.is_local else file
    if len(content) != file.size or not current or current.version != file.version:
        raise UnreadableError(f"the patch {location} has changed since it was listed; run again")
    in_memory = _InMemoryFile(location.protocol, location.path, content=content)
    with _naming_errors(file):
        return open_slide([Entry(in_memory, file.size, "")], header_only=True)


_open_region = lru_cache(maxsize=1)(_open_patch)
"""`_open_patch` for regions, which are read in many parts. Each process keeps the last one open."""


def _require_unique_patches(patches: pa.Table) -> None:
    """Raise if two rows of the table name the same patch."""
    counts = pc.value_counts(patches["patch"])
    if repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1))[:1].to_pylist():
        first, second = patches.filter(pc.field("patch") == repeated[0])["line"][:2].to_pylist()
        raise SetupError(
            f"lines {first} and {second} of the table of patches both name {repeated[0]}; remove one"
        )


def _files_in(source: Location, folders: pa.Array) -> pa.Table:
    """Return the path, size and version of each file in these folders of SOURCE.

    `nfc` is the path in Unicode NFC, as tables have it. macOS stores accents apart from their letters.
    """

    def list_folder(folder: str) -> pa.Table:
        paths, sizes, versions = [], [], []
        for entry in (source / folder if folder else source).entries(deep=False):
            paths.append(escape_path(f"{folder}/{entry.location.name}".lstrip("/")))
            sizes.append(entry.size)
            versions.append(entry.version)
        nfc = [unicodedata.normalize("NFC", path) for path in paths]
        return pa.table([nfc, paths, sizes, versions], schema=_LISTING)

    return pa.concat_tables(source.each(list_folder, folders.to_pylist())).combine_chunks()


def _patch_source(source: Location, rows: pa.Table, files: pa.Table) -> PatchSource:
    """Return one slide's source from its rows of the table and their files, which are null if missing."""
    name, files = rows["slide"][0].as_py(), files.drop_columns("nfc")
    fault = path_fault(name)
    if missing := rows["patch"].filter(files["patch"].is_null()).to_pylist():
        fault = (
            f"{len(missing):,} of its {counted(len(rows), 'patches')} cannot be found under {source} "
            f"({quote_first(missing)}); restore them, or take their rows out of the table"
        )
    facts = rows.drop_columns(["line", "slide", "patch"])
    patches = pa.table([*files.columns, *facts.columns], [*files.column_names, *facts.column_names])
    return PatchSource(escape_path(name), fault=fault, file_list=parquet_bytes(patches), root=source)
