"""One slide's patches: their files as the listing showed them, and what the table says of each.

The slides of a table of patches, with their files as they are now under SOURCE.

The table that `--patches` names: each slide's patches, and what holds for the slide as a whole.
"""

import random
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import Line, Spreadsheet, on_line, open_spreadsheet
from stainops.archive.cohort.table import HEADINGS, CohortRow, CohortTable, cohort_row
from stainops.archive.identity import Content, sampled
from stainops.archive.names import fault_of, printable
from stainops.archive.sources import SlideSource
from stainops.digests import digest
from stainops.errors import (
    MissingError,
    RejectedError,
    SetupError,
    StainopsError,
    StorageError,
    UnreadableError,
    some,
)
from stainops.formats.slide import Box, Mosaic, MosaicSlide, Slide
from stainops.notices import notify
from stainops.slides.opening import open_slide
from stainops.stains.density import RGB
from stainops.storage import Entry, Location, concurrently
from stainops.storage.parquet import open_parquet, parquet_bytes

T = TypeVar("T")
R = TypeVar("R")

OTHER = "table:"  # comes before the heading of each of the table's other columns
MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class PatchSource(SlideSource):
    """The patches of one slide. Its location is SOURCE/ID, although no file need be there.

    `file_list` has a row for each patch, sorted by path, with its `patch`, `bytes`, `version`, `label` and
    other columns. It is kept compressed, because a run holds every slide's, of up to 100,000 rows.
    """

    root: Location
    """SOURCE, which the patches' paths start from."""
    mosaic: Mosaic | None = None
    """How the patches were laid out, if the slide has been written."""

    @property
    def location(self) -> Location:
        return self.root if fault_of(self.id) else self.root / self.id

    @cached_property
    def size(self) -> int:
        return pc.sum(self._files()["bytes"], min_count=0).as_py()

    @cached_property
    def version(self) -> str:
        return digest_of(self._files())

    @property
    def placement(self) -> None:
        return None

    def facts(self) -> pa.Table:
        """Return the columns that can change while the pixels stay: paths, labels and other cells."""
        return self._table().drop_columns(["bytes", "version"])

    def facts_digest(self) -> str:
        return digest_of(self.facts())

    def content(self) -> Content:
        """The patches' lengths serve as a slide's tile table does. A bucket is asked for no checksums."""
        if self.fault:
            raise StorageError(self.fault)
        patches = self._files()
        files = [self._entry(patches, number) for number in range(len(patches))]
        checksums = (file.checksum() if self.root.is_local else file.version for file in files)
        return Content(
            source_size=sum(file.size for file in files),
            source_digest=sampled(max(files, key=lambda file: file.size)),
            source_tiles=digest_of(patches.select(["bytes"])),
            source_checksum=f"patches-{self.root.protocol}:{digest(list(checksums))}",
        )

    def open(self, mpp: float | None = None) -> Slide:
        """Open the patches as one image. Unless `mosaic` is known, the first gives their size and scale."""
        patches, mosaic = self._files(), self.mosaic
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

    def _table(self) -> pa.Table:
        return open_parquet(self.file_list or b"").read(use_threads=False)

    def _files(self) -> pa.Table:
        return self._table().select(["patch", "bytes", "version"])

    def _entry(self, patches: pa.Table, number: int) -> Entry:
        path, size, version = (patches[name][number].as_py() for name in ("patch", "bytes", "version"))
        return Entry(self.root / path, size, version)


def digest_of(columns: pa.Table) -> str:
    return digest([(name, digest(columns[name].to_pylist())) for name in columns.column_names])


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


_FILES = pa.schema({"typed": pa.string(), "patch": pa.string(), "bytes": pa.int64(), "version": pa.string()})


def list_patches(source: Location, patches: pa.Table) -> list[SlideSource]:
    """The slides of a `PatchTable`'s patches, sorted by ID. No patch costs a request of its own."""
    _require_each_once(patches)
    files = _files_in(source, pc.replace_substring_regex(patches["patch"], "/?[^/]*$", "").unique())
    numbers = pc.index_in(patches["patch"], files["typed"])
    if numbers.null_count == len(patches):
        raise SetupError(
            f"none of the table's patches, such as {patches['patch'][0]}, is under {source}; "
            "give as SOURCE the folder that their paths start from"
        )
    order = pc.sort_indices(patches, [("slide", "ascending"), ("patch", "ascending")]).to_numpy()
    ends = pc.run_end_encode(patches["slide"].take(order).combine_chunks()).run_ends.to_numpy()
    return [
        _listed(source, patches.take(own), files.take(numbers.take(own)))
        for own in np.split(order, ends[:-1])
    ]


def _require_each_once(patches: pa.Table) -> None:
    counts = pc.value_counts(patches["patch"])
    if repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1))[:1].to_pylist():
        first, second = patches.filter(pc.field("patch") == repeated[0])["line"][:2].to_pylist()
        raise SetupError(
            f"lines {first} and {second} of the table of patches both name {repeated[0]}; remove one"
        )


def _files_in(source: Location, folders: pa.Array) -> pa.Table:
    def files(folder: str) -> pa.Table:
        paths, sizes, versions = [], [], []
        for entry in (source / folder if folder else source).entries(deep=False):
            paths.append(printable(f"{folder}/{entry.location.name}".lstrip("/")))
            sizes.append(entry.size)
            versions.append(entry.version)
        typed = [unicodedata.normalize("NFC", path) for path in paths]  # macOS stores accents apart
        return pa.table([typed, paths, sizes, versions], schema=_FILES)

    return pa.concat_tables(source.each(files, folders.to_pylist())).combine_chunks()


def _listed(source: Location, rows: pa.Table, files: pa.Table) -> PatchSource:
    name, files = rows["slide"][0].as_py(), files.drop_columns("typed")
    fault = fault_of(name)
    if missing := rows["patch"].filter(files["patch"].is_null()).to_pylist():
        fault = (
            f"{len(missing):,} of its {len(rows):,} patches are not under {source} ({some(missing)}); "
            "restore them, or take their rows out of the table"
        )
    facts = rows.drop_columns(["line", "slide", "patch"])
    patches = pa.table([*files.columns, *facts.columns], [*files.column_names, *facts.column_names])
    return PatchSource(printable(name), fault=fault, file_list=parquet_bytes(patches), root=source)


_HEADINGS = HEADINGS | {
    "patch": ("patch", "patchpath", "patchfile", "patchname", "tile", "tilepath", "path", "filepath",
              "filename", "file", "imagepath", "image"),
    "slide": ("slide", "slideid", "slidename", "wsi", "wsiid"),
}  # fmt: skip
_OF_A_SLIDE = ("centre", "patient", "mpp", "stain", "split")
_WILDS_COLUMNS = {"node", "x_coord", "y_coord", "tumor"}
_WILDS_MPP = 1.0  # it is cut at 10x
_BATCH_LINES = 1 << 13
_SPLITS_GO_BY_PATIENT = (
    "a patient must lie in one split, or the test would not be of new patients. "
    "Correct the column, or rename it to keep it without having it obeyed"
)


@dataclass(frozen=True)
class PatchTable:
    patches: pa.Table
    """The `line`, `slide`, `patch`, `label` and other columns of each."""
    slides: CohortTable


def read_patch_table(location: Location, source: Location) -> PatchTable:
    """Lines are read a batch at a time, and kept as Arrow columns. Raises `SetupError`."""
    with open_spreadsheet(location, "table of patches", _HEADINGS, keys=("patch", "slide")) as sheet:
        if "patch" not in sheet.known and _WILDS_COLUMNS.issubset(sheet.others):
            sheet = _from_wilds(sheet)
        if lacking := [column for column in ("patch", "slide") if column not in sheet.known]:
            raise SetupError(
                f"it has no {lacking[0]} column; it needs patch, each file's path under SOURCE, "
                "and slide, the name of the slide that the patch was cut from"
            )
        slides, batches = _Slides(), []
        rows = ((_path(line, source), slides.add(_row(line, sheet))) for line in sheet.lines)
        headings = [*sheet.others, *filter(None, [sheet.known.get("split")])]
        while batch := list(islice(rows, _BATCH_LINES)):
            batches.append(_columns(batch, headings))
        if not batches:
            raise SetupError("it has no rows beneath its header")
        patches = pa.concat_tables(batches)
        empty = [OTHER + name for name in headings if patches[OTHER + name].null_count == len(patches)]
        return PatchTable(patches.drop_columns(empty), slides.table(sheet))


class _Slides:
    """What the rows of each slide agree on."""

    def __init__(self) -> None:
        self._rows: dict[str | None, CohortRow] = {}
        self._varying: set[str] = set()

    def add(self, row: CohortRow) -> CohortRow:
        first = self._rows.setdefault(row.slide, row)
        facts = {fact: _agreed(fact, first, row) for fact in _OF_A_SLIDE if getattr(row, fact)}
        label = first.label if first.label == row.label else None
        columns = dict(item for item in first.columns.items() if item in row.columns.items())
        self._varying |= (first.columns.keys() | row.columns.keys()) - columns.keys()
        if first.label != row.label:
            self._varying.add("label")
        self._rows[row.slide] = replace(first, **facts, label=label, columns=columns)
        return row

    def table(self, sheet: Spreadsheet) -> CohortTable:
        rows, name = tuple(self._rows.values()), "the table of patches"
        _require_one_split_a_patient(rows)
        for title in sheet.unread_sheets:
            notify(f"the sheet {title!r} of {name} is not read")
        if sheet.known.get("split") in self._varying.union(*(row.columns for row in rows)):
            if any(row.split for row in rows):
                raise SetupError(
                    "its split column holds other values beside train, val or test; "
                    "correct them, or rename the column to keep it without having it obeyed"
                )
            notify(
                f"the split column of {name} does not hold train, val or test; "
                "it is kept like any other column, and is not obeyed"
            )
        return CohortTable(rows, False, name, frozenset(self._varying))


def _require_one_split_a_patient(slides: Iterable[CohortRow]) -> None:
    firsts: dict[str, CohortRow] = {}
    for row in slides:
        if row.patient and row.split and (first := firsts.setdefault(row.patient, row)).split != row.split:
            raise SetupError(
                f"lines {first.line} and {row.line} put the patient {row.patient!r} in {first.split} "
                f"and in {row.split}; {_SPLITS_GO_BY_PATIENT}"
            )


def _agreed(fact: str, first: CohortRow, row: CohortRow) -> Any:
    earlier, value = getattr(first, fact), getattr(row, fact)
    if earlier not in (None, value):
        advice = "correct one or, if they are two slides, name them differently"
        raise SetupError(
            f"line {row.line} gives the slide {row.slide!r} the {fact} {value!r}, and an earlier line "
            f"{earlier!r}; {_SPLITS_GO_BY_PATIENT if fact == 'split' else advice}"
        )
    return value


def _row(line: Line, sheet: Spreadsheet) -> CohortRow:
    if (split := cells.other(line.known.get("split"))) and not cells.names_a_split(split):
        line.others[sheet.known["split"]] = line.known.pop("split")
    if not (row := cohort_row(line)).slide:
        raise SetupError(f"line {line.number} names no slide")
    return row


def _path(line: Line, source: Location) -> str:
    with on_line(line.number):
        if not (given := cells.text(line.known["patch"])):
            raise SetupError("it names no patch")
        path = given.replace("\\", "/").removeprefix("./").removeprefix(f"{source.url}/")
        if {"", ".", ".."}.intersection(path.split("/")):
            raise SetupError(f"the patch {given!r} is not a path under SOURCE, {source}")
    return path


def _columns(batch: list[tuple[str, CohortRow]], headings: list[str]) -> pa.Table:
    paths, rows = zip(*batch, strict=True)
    texts = {
        "slide": [row.slide for row in rows],
        "patch": paths,
        "label": [row.label for row in rows],
        **{OTHER + heading: [row.columns.get(heading) for row in rows] for heading in headings},
    }
    columns = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    return pa.table({"line": pa.array([row.line for row in rows], pa.int32()), **columns})


def _from_wilds(sheet: Spreadsheet) -> Spreadsheet:
    """Camelyon17-WILDS's metadata.csv, which names no files.

    Its `slide` is a serial number, and its `split` divides each slide's patches, so both are renamed.
    """

    def translated() -> Iterator[Line]:
        for number, known, others in sheet.lines:
            patient = f"patient_{cells.text(known.get('patient')):0>3}"
            node, x, y = (cells.text(others[name]) for name in ("node", "x_coord", "y_coord"))
            slide = f"{patient}_node_{node}"
            others |= {"wilds_slide": known["slide"], "wilds_split": known.pop("split", None)}
            patch, label = f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png", others.pop("tumor")
            ours = {"patch": patch, "slide": slide, "patient": patient, "label": label}
            yield Line(number, {"mpp": _WILDS_MPP} | known | ours, others)

    others = (*(name for name in sheet.others if name != "tumor"), "wilds_slide", "wilds_split")
    return Spreadsheet({"patch": "patch", "slide": "slide"}, others, translated(), sheet.unread_sheets)


MAX_SIDE = 512
MANY = 200
_MAX_SMALL_BYTES = 9 * MAX_SIDE**2  # 16-bit RGBA, uncompressed, and a header
_SAMPLE = 48


def refuse_unlisted_patches(slides: Sequence[SlideSource]) -> None:
    """Raise if many of these slides look like patches, since each would get a profile of its own."""
    suspects = [slide for slide in slides if slide.size <= _MAX_SMALL_BYTES]
    if len(suspects) < MANY:
        return
    small = concurrently(_is_small, random.Random(0).sample(suspects, _SAMPLE))
    if (count := len(suspects) * sum(small) // _SAMPLE) >= MANY:
        raise SetupError(
            f"SOURCE holds {'' if all(small) else 'about '}{count:,} images of {MAX_SIDE} px or less, which "
            "look like patches. A patch is too small to show its slide's stains, so give --patches TABLE, "
            "with the columns patch and slide (for Camelyon17-WILDS, its metadata.csv). If each image really "
            "is a slide of its own, give --small-slides. Nothing was written"
        )


def _is_small(listed: SlideSource) -> bool:
    try:
        slide = listed.open()
    except StainopsError:  # it will fail by name
        return False
    return max(slide.width, slide.height) <= MAX_SIDE
