"""Archives of patches: images that the user cut from slides beforehand, and lists in a table.

`read_patch_table` reads the table that `--patches` names. `list_patches` finds its files under SOURCE and
returns a `PatchSource` for each slide, which opens the slide's patches as one image. If no table is given,
`refuse_unlisted_patches` keeps a folder of patches from being processed as slides.
"""

import random
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import Line, Spreadsheet, on_line, open_spreadsheet
from stainops.archive.cohort.table import (
    FACTS,
    HEADINGS,
    OTHER_COLUMN_PREFIX,
    CohortRow,
    CohortTable,
    cohort_row,
    headings_of,
)
from stainops.archive.identity import Content, sample_digest
from stainops.archive.names import escape_path, path_fault
from stainops.archive.sources import SlideSource
from stainops.digests import digest
from stainops.errors import (
    MissingError,
    RejectedError,
    SetupError,
    StainopsError,
    StorageError,
    UnreadableError,
    quote_first,
)
from stainops.formats.slide import Box, Mosaic, MosaicSlide, Slide
from stainops.notices import notify
from stainops.slides.opening import open_slide
from stainops.stains.density import RGB
from stainops.storage import Entry, Location, concurrently
from stainops.storage.parquet import open_parquet, parquet_bytes

T = TypeVar("T")
R = TypeVar("R")

_MAX_FILE_BYTES = 64 << 20

_LISTING = pa.schema({"nfc": pa.string(), "patch": pa.string(), "bytes": pa.int64(), "version": pa.string()})

_HEADINGS = HEADINGS | {
    "patch": ("patch", "patchpath", "patchfile", "patchname", "tile", "tilepath", "path", "filepath",
              "filename", "file", "imagepath", "image"),
    "slide": ("slide", "slideid", "slidename", "wsi", "wsiid"),
}  # fmt: skip
_SLIDE_FACTS = tuple(fact for fact in FACTS if fact != "label")
_WILDS_COLUMNS = {"node", "x_coord", "y_coord", "tumor"}
_WILDS_MPP = 1.0  # Camelyon17-WILDS is cut at 10x.
_BATCH_LINES = 1 << 13
_SPLIT_ADVICE = (
    "a patient must be in only one split, or the test set would not hold new patients. "
    "Correct the column, or rename it to keep it as an ordinary column"
)

MAX_PATCH_SIDE = 512
"""The greatest width and height, in pixels, of an image that is suspected to be a patch."""
MIN_SUSPECTED_PATCHES = 200
"""The number of such images from which an archive is taken to hold patches."""
_MAX_SMALL_BYTES = 9 * MAX_PATCH_SIDE**2  # This allows for uncompressed 16-bit RGBA and a header.
_SAMPLE_SIZE = 48


@dataclass(frozen=True)
class PatchTable:
    """The table that `--patches` names, split into values for each patch and for each slide."""

    patches: pa.Table
    """A row for each patch, with its `line`, `slide`, `patch`, `label` and other columns."""
    slides: CohortTable
    """A row for each slide, with the values that all of its patches share."""
    public_columns: tuple[str, ...] = ()
    """The columns that are always copied, because they belong to a public data set and name nobody."""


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
        """Open the patches as one image. Unless `mosaic` is known, the first gives their size and scale."""
        patches, mosaic = self._files(), self.mosaic
        if mosaic is None:
            first, file_mpp = _read_patch(self._entry(patches, 0))
            mosaic, mpp = Mosaic.of(len(patches), first.shape[1], first.shape[0]), mpp or file_mpp

        def read(number: int) -> RGB:
            rgb, _ = _read_patch(file := self._entry(patches, number))
            if rgb.shape[:2] != (mosaic.height, mosaic.width):
                raise UnreadableError(
                    f"its patches must be of one size, but {file.location} has {rgb.shape[1]} x "
                    f"{rgb.shape[0]} pixels and {patches['patch'][0]} has {mosaic.width} x {mosaic.height}; "
                    "remove the patches of other sizes from the table"
                )
            return rgb

        return MosaicSlide(mosaic, lambda numbers: self.root.each(read, numbers), mpp)

    def _table(self) -> pa.Table:
        return open_parquet(self.file_list or b"").read(use_threads=False)

    def _files(self) -> pa.Table:
        return self._table().select(["patch", "bytes", "version"])

    def _entry(self, patches: pa.Table, number: int) -> Entry:
        path, size, version = (patches[name][number].as_py() for name in ("patch", "bytes", "version"))
        return Entry(self.root / path, size, version)


def read_patch_table(location: Location, source: Location) -> PatchTable:
    """Read a table of patches whose paths start from `source`, or raise `SetupError`.

    Lines are read in batches and kept as Arrow columns, because there may be millions.
    """
    with open_spreadsheet(location, "table of patches", _HEADINGS, keys=("patch", "slide")) as sheet:
        if is_wilds := "patch" not in sheet.known and _WILDS_COLUMNS.issubset(sheet.others):
            sheet = _from_wilds(sheet)
        if lacking := [column for column in ("patch", "slide") if column not in sheet.known]:
            raise SetupError(
                f"it has no {lacking[0]} column; it needs patch, each file's path under SOURCE, "
                "and slide, the name of the slide that the patch was cut from"
            )
        slides, batches = _SlideRows(), []
        rows = ((_parse_path(line, source), slides.add(_parse_row(line, sheet))) for line in sheet.lines)
        headings = [*sheet.others, *filter(None, [sheet.known.get("split")])]
        while batch := list(islice(rows, _BATCH_LINES)):
            batches.append(_to_arrow(batch, headings))
        if not batches:
            raise SetupError("it has no rows beneath its header")
        patches = pa.concat_tables(batches)
        empty = [
            OTHER_COLUMN_PREFIX + name
            for name in headings
            if patches[OTHER_COLUMN_PREFIX + name].null_count == len(patches)
        ]
        public = ("node", "x_coord", "y_coord", "wilds_slide", "wilds_split") if is_wilds else ()
        return PatchTable(patches.drop_columns(empty), slides.table(sheet), public)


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


def refuse_unlisted_patches(slides: Sequence[SlideSource]) -> None:
    """Raise if many of these slides look like patches, since each would get a profile of its own."""
    suspects = [slide for slide in slides if slide.size <= _MAX_SMALL_BYTES]
    if len(suspects) < MIN_SUSPECTED_PATCHES:
        return
    small = concurrently(_is_small, random.Random(0).sample(suspects, _SAMPLE_SIZE))
    if (count := len(suspects) * sum(small) // _SAMPLE_SIZE) >= MIN_SUSPECTED_PATCHES:
        raise SetupError(
            f"SOURCE holds {'' if all(small) else 'about '}{count:,} images of {MAX_PATCH_SIDE} px or less, "
            "which look like patches. A patch is too small to show its slide's stains, so give --patches "
            "TABLE, with the columns patch and slide (for Camelyon17-WILDS, its metadata.csv). If each image "
            "really is a slide of its own, give --small-slides. Nothing was written"
        )


class _SlideRows:
    """A collector that merges the rows of each slide's patches into one cohort row."""

    def __init__(self) -> None:
        self._rows: dict[str | None, CohortRow] = {}
        self._varying: set[str] = set()

    def add(self, row: CohortRow) -> CohortRow:
        """Merge a patch's row into its slide's, and return the patch's row unchanged."""
        first = self._rows.setdefault(row.slide, row)
        facts = {fact: _consistent_value(fact, first, row) for fact in _SLIDE_FACTS if getattr(row, fact)}
        label = first.label if first.label == row.label else None
        columns = dict(item for item in first.columns.items() if item in row.columns.items())
        self._varying |= (first.columns.keys() | row.columns.keys()) - columns.keys()
        if first.label != row.label:
            self._varying.add("label")
        self._rows[row.slide] = replace(first, **facts, label=label, columns=columns)
        return row

    def table(self, sheet: Spreadsheet) -> CohortTable:
        """Return the merged rows as a cohort table, after checking their splits."""
        rows, name = tuple(self._rows.values()), "the table of patches"
        _require_one_split_per_patient(rows)
        for title in sheet.unread_sheets:
            notify(f"the sheet {title!r} of {name} is not read")
        has_splits = sheet.known.get("split") not in self._varying.union(*(row.columns for row in rows))
        if not has_splits:
            if any(row.split for row in rows):
                raise SetupError(
                    "its split column holds other values besides train, val or test; "
                    "correct them, or rename the column to keep it as an ordinary one"
                )
            notify(
                f"the split column of {name} does not hold train, val or test; "
                "it is treated like any other column, and does not set the splits"
            )
        return CohortTable(
            rows, False, name, headings_of(sheet, has_splits=has_splits), frozenset(self._varying)
        )


def _require_one_split_per_patient(slides: Iterable[CohortRow]) -> None:
    firsts: dict[str, CohortRow] = {}
    for row in slides:
        if row.patient and row.split and (first := firsts.setdefault(row.patient, row)).split != row.split:
            raise SetupError(
                f"lines {first.line} and {row.line} put the patient {row.patient!r} in {first.split} "
                f"and in {row.split}; {_SPLIT_ADVICE}"
            )


def _consistent_value(fact: str, first: CohortRow, row: CohortRow) -> Any:
    """Return a row's value of a slide-level column, or raise if an earlier row gave another."""
    earlier, value = getattr(first, fact), getattr(row, fact)
    if earlier not in (None, value):
        advice = "correct one or, if they are two slides, name them differently"
        raise SetupError(
            f"line {row.line} gives the slide {row.slide!r} the {fact} {value!r}, and an earlier line "
            f"{earlier!r}; {_SPLIT_ADVICE if fact == 'split' else advice}"
        )
    return value


def _parse_row(line: Line, sheet: Spreadsheet) -> CohortRow:
    """Parse a patch's line. A split that is not train, val or test is kept as an ordinary column."""
    if (split := cells.other(line.known.get("split"))) and not cells.names_a_split(split):
        line.others[sheet.known["split"]] = line.known.pop("split")
    if not (row := cohort_row(line)).slide:
        raise SetupError(f"line {line.number} names no slide")
    return row


def _parse_path(line: Line, source: Location) -> str:
    """Return the path under SOURCE of the patch that a line names."""
    with on_line(line.number):
        if not (given := cells.text(line.known["patch"])):
            raise SetupError("it names no patch")
        path = given.replace("\\", "/").removeprefix("./").removeprefix(f"{source.url}/")
        if {"", ".", ".."}.intersection(path.split("/")):
            raise SetupError(f"the patch {given!r} is not a path under SOURCE, {source}")
    return path


def _to_arrow(batch: list[tuple[str, CohortRow]], headings: list[str]) -> pa.Table:
    """Return a batch of paths and rows as an Arrow table."""
    paths, rows = zip(*batch, strict=True)
    texts = {
        "slide": [row.slide for row in rows],
        "patch": paths,
        "label": [row.label for row in rows],
        **{OTHER_COLUMN_PREFIX + heading: [row.columns.get(heading) for row in rows] for heading in headings},
    }
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    return pa.table({"line": pa.array([row.line for row in rows], pa.int32()), **columns})


def _from_wilds(sheet: Spreadsheet) -> Spreadsheet:
    """Translate the metadata.csv of Camelyon17-WILDS, which names no files, into a table of patches.

    Its `slide` is a serial number, and its `split` divides each slide's patches, so both are renamed.
    """

    def translate_lines() -> Iterator[Line]:
        for number, known, others in sheet.lines:
            patient = f"patient_{cells.text(known.get('patient')):0>3}"
            node, x, y = (cells.text(others[name]) for name in ("node", "x_coord", "y_coord"))
            slide = f"{patient}_node_{node}"
            others |= {"wilds_slide": known["slide"], "wilds_split": known.pop("split", None)}
            patch, label = f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png", others.pop("tumor")
            derived = {"patch": patch, "slide": slide, "patient": patient, "label": label}
            yield Line(number, {"mpp": _WILDS_MPP} | known | derived, others)

    others = (*(name for name in sheet.others if name != "tumor"), "wilds_slide", "wilds_split")
    return Spreadsheet({"patch": "patch", "slide": "slide"}, others, translate_lines(), sheet.unread_sheets)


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


def _read_patch(file: Entry) -> tuple[RGB, float | None]:
    """Return a patch's pixels, (height, width, 3) uint8, and its mpp, using a single request."""
    location = file.location
    if file.size > _MAX_FILE_BYTES:
        raise UnreadableError(f"{location} is too large for a patch, at over {_MAX_FILE_BYTES >> 20} MiB")
    try:
        content = location.read()
    except MissingError:
        raise UnreadableError(f"the patch {location} is gone; run again") from None
    current = location.entry() if location.is_local else file
    if len(content) != file.size or not current or current.version != file.version:
        raise UnreadableError(f"the patch {location} has changed since it was listed; run again")
    try:
        image = open_slide(
            [Entry(_InMemoryFile(location.protocol, location.path, content=content), file.size, "")]
        )
        return image.read(0, Box(0, 0, image.width, image.height)), image.mpp
    except (UnreadableError, RejectedError) as error:
        raise UnreadableError(f"the patch {location}: {error}") from None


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
            f"{len(missing):,} of its {len(rows):,} patches are not under {source} ({quote_first(missing)}); "
            "restore them, or take their rows out of the table"
        )
    facts = rows.drop_columns(["line", "slide", "patch"])
    patches = pa.table([*files.columns, *facts.columns], [*files.column_names, *facts.column_names])
    return PatchSource(escape_path(name), fault=fault, file_list=parquet_bytes(patches), root=source)


def _is_small(source: SlideSource) -> bool:
    try:
        slide = source.open()
    except StainopsError:  # The run will report this slide as failed.
        return False
    return max(slide.width, slide.height) <= MAX_PATCH_SIDE
