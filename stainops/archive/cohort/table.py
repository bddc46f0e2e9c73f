"""Reading cohort tables, which give the user's metadata for each slide or for each patient."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import Line, Spreadsheet, on_line, open_spreadsheet
from stainops.errors import quote_first
from stainops.notices import notify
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
"""The accepted headings of each column that stainops interprets, best first."""
FACTS = ("centre", "patient", "label", "mpp", "stain", "split")
"""The recognised columns that describe a slide, as opposed to naming it."""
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

    def cell_names(self) -> list[str]:
        """Return the names of all the cells that each row fills or clears."""
        return list(dict.fromkeys([*self.headings, *(name for row in self.rows for name in row.cells())]))


def headings_of(sheet: Spreadsheet, *, has_splits: bool) -> tuple[str, ...]:
    """Return the names of a sheet's columns as in `Cells`. Without splits, its split column has no role."""
    facts = [fact for fact in FACTS if fact in sheet.known and (has_splits or fact != "split")]
    return (*facts, *(OTHER_COLUMN_PREFIX + heading for heading in sheet.others))


def read_tables(urls: Sequence[str]) -> list[CohortTable]:
    """Read the tables that `--table` names, each once, or raise `SetupError`."""
    locations = list(dict.fromkeys(map(Location.parse, urls)))
    if len(locations) == 1:
        return [read_table(locations[0])]
    return [read_table(location, location.name) for location in locations]


def read_table(location: Location, name: str = "the cohort table") -> CohortTable:
    """Read one cohort table, which notices will call `name`, or raise `SetupError`."""
    with open_spreadsheet(location, "cohort table", HEADINGS, keys=("slide", "patient")) as sheet:
        lines = list(sheet.lines)
        for title in sheet.unread_sheets:
            notify(f"the sheet {title!r} of {name} is not read; save it as a table of its own")
        splits = {value for line in lines if (value := cells.other(line.known.get("split")))}
        has_splits = not splits or any(map(cells.names_a_split, splits))
        if not has_splits:
            notify(
                f"the split column of {name} holds {quote_first(sorted(splits))}, not train, val or test; "
                "it is treated like any other column, and does not set the splits"
            )
            for line in lines:
                line.others[sheet.known["split"]] = line.known.pop("split")
        rows = tuple(row for row in map(cohort_row, lines) if row != CohortRow(row.line, None))
    if not rows:
        notify(f"{name} has no rows beneath its header")
    return CohortTable(rows, "slide" not in sheet.known, name, headings_of(sheet, has_splits=has_splits))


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
