"""The table of patches, which says which slide each patch was cut from.

`read_patch_table` reads the file that `--patches` names. `parse_patches` splits its lines, or those that
`folders` has made, into the values of each patch and those of each slide.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import (
    NO_CHOICES,
    Choices,
    Line,
    Spreadsheet,
    on_line,
    open_spreadsheet,
)
from stainops.archive.cohort.table import (
    FACTS,
    HEADINGS,
    OTHER_COLUMN_PREFIX,
    CohortRow,
    CohortTable,
    cohort_row,
    headings_of,
)
from stainops.errors import SetupError
from stainops.notices import notify
from stainops.storage import Location

_HEADINGS = HEADINGS | {
    "patch": ("patch", "patchpath", "patchfile", "patchname", "tile", "tilepath", "path", "filepath",
              "filename", "file", "imagepath", "image"),
    "slide": ("slide", "slideid", "slidename", "wsi", "wsiid"),
}  # fmt: skip
_SLIDE_FACTS = tuple(fact for fact in FACTS if fact != "label")
_WILDS_COLUMNS = {"node", "x_coord", "y_coord", "tumor"}
_WILDS_MPP = 1.0  # Camelyon17-WILDS is cut at 10x.
_BATCH_LINES = 1 << 13
_SPLIT_RULE = "a patient must be in only one split, or the test set would not hold new patients"


class Origin(NamedTuple):
    """The words with which messages refer to a table of patches. The defaults are those for a file."""

    name: str = "the table of patches"
    cite: Callable[[int], str] = "line {}".format
    """A function that names the line with a given number."""
    conflict_advice: str = "correct one or, if they are two slides, name them differently"
    split_advice: str = "Correct the column, or rename it to keep it as an ordinary column"


@dataclass(frozen=True)
class PatchTable:
    """A table of patches, split into values for each patch and for each slide."""

    patches: pa.Table
    """A row for each patch, with its `line`, `slide`, `patch`, `label` and other columns."""
    slides: CohortTable
    """A row for each slide, with the values that all of its patches share."""
    public_columns: tuple[str, ...] = ()
    """The columns that are always copied, because they belong to a public data set and name nobody."""


def read_patch_table(location: Location, source: Location, choices: Choices = NO_CHOICES) -> PatchTable:
    """Read a table of patches whose paths start from `source`, or raise `SetupError`."""
    with open_spreadsheet(location, "table of patches", _HEADINGS, ("patch", "slide"), choices) as sheet:
        if is_wilds := "patch" not in sheet.known and _WILDS_COLUMNS.issubset(sheet.others):
            sheet = _from_wilds(sheet)
        if lacking := [column for column in ("patch", "slide") if column not in sheet.known]:
            raise SetupError(
                f"it has no {lacking[0]} column; it needs patch, each file's path under SOURCE, "
                "and slide, the name of the slide that the patch was cut from. If it has them under other "
                f"headings, give --column {lacking[0]}=HEADING"
            )
        public = ("node", "x_coord", "y_coord", "wilds_slide", "wilds_split") if is_wilds else ()
        table = parse_patches(sheet, source, Origin())
        slides = replace(table.slides, roles=sheet.known, sheet=sheet.sheet)
        return PatchTable(table.patches, slides, public)


def parse_patches(sheet: Spreadsheet, source: Location, origin: Origin) -> PatchTable:
    """Parse a sheet that has the columns patch and slide, or raise `SetupError`.

    Lines are read in batches and kept as Arrow columns, because there may be millions.
    """
    slides, batches = _SlideRows(origin), []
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
    return PatchTable(patches.drop_columns(empty), slides.table(sheet))


def sheet_of(known: Iterable[str], others: Iterable[str], lines: Iterator[Line]) -> Spreadsheet:
    """Return a sheet of lines that stainops has made, in which each known column has its standard name."""
    return Spreadsheet({column: column for column in known}, tuple(others), lines, ())


class _SlideRows:
    """A collector that merges the rows of each slide's patches into one cohort row."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._rows: dict[str | None, CohortRow] = {}
        self._varying: set[str] = set()

    def add(self, row: CohortRow) -> CohortRow:
        """Merge a patch's row into its slide's, and return the patch's row unchanged."""
        first = self._rows.setdefault(row.slide, row)
        facts = {
            fact: _consistent_value(fact, first, row, self._origin)
            for fact in _SLIDE_FACTS
            if getattr(row, fact)
        }
        label = first.label if first.label == row.label else None
        columns = dict(item for item in first.columns.items() if item in row.columns.items())
        self._varying |= (first.columns.keys() | row.columns.keys()) - columns.keys()
        if first.label != row.label:
            self._varying.add("label")
        self._rows[row.slide] = replace(first, **facts, label=label, columns=columns)
        return row

    def table(self, sheet: Spreadsheet) -> CohortTable:
        """Return the merged rows as a cohort table, after checking their splits."""
        rows, name = tuple(self._rows.values()), self._origin.name
        _require_one_split_per_patient(rows, self._origin)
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


def _require_one_split_per_patient(slides: Iterable[CohortRow], origin: Origin) -> None:
    firsts: dict[str, CohortRow] = {}
    for row in slides:
        if row.patient and row.split and (first := firsts.setdefault(row.patient, row)).split != row.split:
            raise SetupError(
                f"{origin.cite(first.line)} and {origin.cite(row.line)} put the patient {row.patient!r} in "
                f"{first.split} and in {row.split}; {_SPLIT_RULE}. {origin.split_advice}"
            )


def _consistent_value(fact: str, first: CohortRow, row: CohortRow, origin: Origin) -> Any:
    """Return a row's value of a slide-level column, or raise if an earlier row gave another."""
    earlier, value = getattr(first, fact), getattr(row, fact)
    if earlier not in (None, value):
        advice = f"{_SPLIT_RULE}. {origin.split_advice}" if fact == "split" else origin.conflict_advice
        raise SetupError(
            f"{origin.cite(row.line)} gives the slide {row.slide!r} the {fact} {value!r}, and an earlier "
            f"patch gives it {earlier!r}; {advice}"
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
    return sheet_of(("patch", "slide"), others, translate_lines())
