"""The cohort table: what the user knows about each slide, or about each patient."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import Line, Spreadsheet, on_line, open_spreadsheet
from stainops.errors import some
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
FACTS = ("centre", "patient", "label", "mpp", "stain", "split")


@dataclass(frozen=True, slots=True)
class CohortRow:
    """One line of the table. What it leaves empty is None, or is not among its other `columns`."""

    line: int
    slide: str | None
    centre: str | None = None
    patient: str | None = None
    label: str | None = None
    mpp: float | None = None
    stain: str | None = None
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CohortTable:
    rows: tuple[CohortRow, ...]
    by_patient: bool = False
    """A clinical table has no slide column: a row holds for all of its patient's slides."""
    name: str = "the cohort table"
    varying: frozenset[str] = frozenset()
    """The facts and columns that differ between the patches of a slide, and so are empty in its row."""


def read_tables(urls: Sequence[str]) -> list[CohortTable]:
    """The tables that `--table` names. Raises `SetupError`."""
    locations = list(dict.fromkeys(map(Location.parse, urls)))
    if len(locations) == 1:
        return [read_table(locations[0])]
    return [read_table(location, location.name) for location in locations]


def read_table(location: Location, name: str = "the cohort table") -> CohortTable:
    with open_spreadsheet(location, "cohort table", HEADINGS, keys=("slide", "patient")) as sheet:
        return cohort_table(sheet, list(sheet.lines), name)


def cohort_table(sheet: Spreadsheet, lines: Sequence[Line], name: str) -> CohortTable:
    """The meaning of any table's cohort columns. Its other known columns are the caller's to read."""
    for title in sheet.unread_sheets:
        notify(f"the sheet {title!r} of {name} is not read; save it as a table of its own")
    splits = {value for line in lines if (value := cells.other(line.known.get("split")))}
    if splits and not any(map(cells.names_a_split, splits)):
        notify(
            f"the split column of {name} holds {some(sorted(splits))}, not train, val or test; "
            "it is kept like any other column, and is not obeyed"
        )
        for line in lines:
            line.others[sheet.known["split"]] = line.known.pop("split")
    rows = tuple(row for row in map(cohort_row, lines) if row != CohortRow(row.line, None))
    if not rows:
        notify(f"{name} has no rows beneath its header")
    return CohortTable(rows, "slide" not in sheet.known, name)


def cohort_row(line: Line) -> CohortRow:
    given = line.known.get
    with on_line(line.number):
        return CohortRow(
            line.number,
            slide=cells.name(given("slide"), "slide"),
            centre=cells.name(given("centre"), "centre"),
            patient=cells.name(given("patient"), "patient"),
            label=cells.name(given("label"), "label"),
            mpp=cells.mpp(given("mpp")),
            stain=cells.name(given("stain"), "stain"),
            split=cells.split(given("split")),
            columns={name: value for name, cell in line.others.items() if (value := cells.other(cell))},
        )
