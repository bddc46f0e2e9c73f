"""Reading cohort tables, which give the user's metadata for each slide or for each patient."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stainops.archive.cohort import cells
from stainops.archive.cohort.grids import is_among, open_grids
from stainops.archive.cohort.keys import KeyFinder
from stainops.archive.cohort.published import as_ordinary_table
from stainops.archive.cohort.spreadsheet import Choices, Line, Spreadsheet, find_table, on_line
from stainops.archive.names import match_names
from stainops.errors import SetupError, counted, quote_first
from stainops.notices import collect_notices, notify
from stainops.storage import Location

# "Site" and "case" are left out on purpose: a site may be an organ, and a patient has many cases.
HEADINGS = {
    "slide": ("slide", "slideid", "slidename", "filename", "file", "slidepath", "filepath", "path",
              "imageid", "image", "wsi"),
    "centre": ("centre", "center", "centreid", "centerid", "centrename", "centername"),
    "patient": ("patient", "patientid", "bcrpatientbarcode", "casesubmitterid", "casessubmitterid"),
    "label": ("label",),
    "mpp": ("mpp", "micronsperpixel"),
    "stain": ("stain", "staining"),
    "split": ("split",),
}  # fmt: skip
"""The usual headings of each role, best first."""
FACTS = ("centre", "patient", "label", "mpp", "stain", "split")
"""The recognised columns that describe a slide, as opposed to naming it."""
_KEYS = ("slide", "patient")
OTHER_COLUMN_PREFIX = "table:"
"""The prefix that tells the heading of a column with no role from the name of one of the `FACTS`."""

Cells = dict[str, Any]
"""Cells by the name of a fact, or by a prefixed heading. An empty cell is None."""


@dataclass(frozen=True, slots=True)
class CohortRow:
    """One line of a cohort table. An empty cell is None, or is absent from `columns`."""

    line: int
    slide: str | None
    centre: str | None = None
    patient: str | None = None
    label: str | None = None
    mpp: float | None = None
    stain: str | None = None
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """The cells of the columns that stainops does not interpret, by heading."""

    def cells(self) -> Cells:
        """Return the cells that are not empty."""
        facts = {fact: value for fact in FACTS if (value := getattr(self, fact)) is not None}
        return facts | {OTHER_COLUMN_PREFIX + heading: cell for heading, cell in self.columns.items()}


@dataclass(frozen=True)
class CohortTable:
    """The parsed rows of one cohort table."""

    rows: tuple[CohortRow, ...]
    by_patient: bool = False
    """Whether the table has no slide column, so that a row applies to all of its patient's slides."""
    name: str = "the cohort table"
    """The name by which messages refer to the table."""
    headings: tuple[str, ...] = ()
    """The names of its columns as in `Cells`, with those that are empty in every row."""
    varying: frozenset[str] = frozenset()
    """The columns whose values differ between the patches of a slide, and so are empty in its row."""
    roles: dict[str, str] = field(default_factory=dict)
    """The heading of the column that has each role."""
    sheet: str | None = None
    """The name of the workbook's sheet that holds the table."""

    def all_headings(self) -> list[str]:
        """Return the headings as the file has them, starting with those of the columns that have a role."""
        others = [name for name in self.cell_names() if name not in FACTS]
        return [*self.roles.values(), *(name.removeprefix(OTHER_COLUMN_PREFIX) for name in others)]

    def cell_names(self) -> list[str]:
        """Return the names of all the cells that each row fills or clears."""
        return list(dict.fromkeys([*self.headings, *(name for row in self.rows for name in row.cells())]))


def headings_of(sheet: Spreadsheet, *, has_splits: bool) -> tuple[str, ...]:
    """Return the names of a sheet's columns as in `Cells`. Without splits, its split column has no role."""
    facts = [fact for fact in FACTS if fact in sheet.known and (has_splits or fact != "split")]
    return (*facts, *(OTHER_COLUMN_PREFIX + heading for heading in sheet.others))


def read_tables(urls: Sequence[str], choices: Choices, finder: KeyFinder) -> list[CohortTable]:
    """Read the tables that `--table` names, each once, or raise `SetupError`.

    `finder` knows the slides and patients, by which each table's key column is found.
    """
    locations = list(dict.fromkeys(map(Location.parse, urls)))
    names = {file: file.name if len(locations) > 1 else "the cohort table" for file in locations}
    if len(locations) > 1 or len(choices.sheets) > 1:  # One table may give the patients that another names.
        tables = []
        for location in locations:
            with collect_notices(), suppress(SetupError):
                tables += _read_file(location, names[location], choices, finder)
        finder = with_patients_of(tables, finder)
    tables = [table for file in locations for table in _read_file(file, names[file], choices, finder)]
    patients = {row.patient for table in tables if table.by_patient for row in table.rows if row.patient}
    if slides := finder.slides_named_after(patients):
        rows = tuple(CohortRow(0, slide_id, patient=patient) for patient, slide_id in slides.items())
        tables.append(CohortTable(rows, name="the patients' IDs", headings=("patient",)))
    return tables


def require_choices_used(given: Choices, tables: Sequence[CohortTable]) -> None:
    """Raise if a --column or --sheet of this command names something that none of its tables has."""
    headings = list(dict.fromkeys(heading for table in tables for heading in table.all_headings()))
    for role, heading in given.pairs():
        if heading and not is_among(heading, headings):
            found = f"the columns are {quote_first(headings, 30)}" if tables else "give --table too"
            raise SetupError(f"--column {role}={heading}: no table has that heading; {found}")
    for sheet in filter(None, given.sheets):
        if not is_among(sheet, [table.sheet for table in tables if table.sheet]):
            raise SetupError(f"--sheet {sheet}: no workbook that this command reads has that sheet")


def _read_file(location: Location, name: str, choices: Choices, finder: KeyFinder) -> list[CohortTable]:
    """Return the table in a file, which notices will call `name`, or one for each sheet of --sheet."""
    with open_grids(location, "cohort table", choices.sheets) as grids:
        grids = list(map(as_ordinary_table, grids))
        chosen = [[grid] for grid in grids if is_among(grid.sheet, choices.sheets)]
        sheets = [find_table(among, HEADINGS, _KEYS, choices, finder.find_key) for among in chosen or [grids]]
        return [_parse(sheet, f"the sheet {sheet.sheet!r}" if chosen else name) for sheet in sheets]


def with_patients_of(tables: Sequence[CohortTable], finder: KeyFinder) -> KeyFinder:
    """Return a finder that also knows the patients that these tables give to slides."""
    given = {row.slide: row.patient for table in tables for row in table.rows if row.slide and row.patient}
    matches = match_names(given, finder.ids)
    patients = {finder.ids[match.slide_ids[0]]: given[name] for name, match in matches.items()}
    return KeyFinder(finder.ids, {**finder.patients, **patients})


def _parse(sheet: Spreadsheet, name: str) -> CohortTable:
    lines, roles = list(sheet.lines), dict(sheet.known)
    for title in sheet.unread_sheets:
        notify(f"the sheet {title!r} of {name} is not read; give --sheet for each sheet that you want")
    splits = {value for line in lines if (value := cells.other(line.known.get("split")))}
    has_splits = not splits or any(map(cells.names_a_split, splits))
    if not has_splits:
        notify(
            f"the split column of {name} holds {quote_first(sorted(splits))}, not train, val or test; "
            "it is treated like any other column, and does not set the splits"
        )
        for line in lines:
            line.others[sheet.known["split"]] = line.known.pop("split")
        del roles["split"]
    rows = tuple(row for row in map(cohort_row, lines) if row != CohortRow(row.line, None))
    if not rows:
        notify(f"{name} has no rows beneath its header")
    if dashes := sum(
        line.known.get("label") == "-" and not cells.other(line.known["label"]) for line in lines
    ):
        labels = counted(dashes, "labels", f"of {name} [is|are]")
        notify(f"{labels} '-', which counts as empty where no label is '+'")
    headings = headings_of(sheet, has_splits=has_splits)
    return CohortTable(rows, "slide" not in roles, name, headings, roles=roles, sheet=sheet.sheet)


def cohort_row(line: Line) -> CohortRow:
    """Parse one line of a table, or raise `SetupError` with its line number."""
    known = line.known.get
    with on_line(line.number):
        return CohortRow(
            line.number,
            slide=cells.name(known("slide"), "slide"),
            centre=cells.name(known("centre"), "centre"),
            patient=cells.name(known("patient"), "patient"),
            label=cells.name(known("label"), "label"),
            mpp=cells.mpp(known("mpp")),
            stain=cells.name(known("stain"), "stain"),
            split=cells.split(known("split")),
            columns={name: value for name, cell in line.others.items() if (value := cells.other(cell))},
        )
