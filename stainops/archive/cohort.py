"""The cohort table: what the user knows about each slide."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from stainops.archive import cells
from stainops.archive.sheets import MisquotedError, Sheet, sheets
from stainops.errors import SetupError, StorageError
from stainops.storage import Location

MAX_BYTES = 512 << 20
_HEADER_LINES = 100  # among which the header must be

# Best first. "Site" and "case" are left out on purpose: a site may be an organ, and a patient has many cases.
_HEADINGS = {
    "slide": ("slide", "slideid", "slidename", "filename", "file", "slidepath", "filepath", "path",
              "imageid", "image"),
    "centre": ("centre", "center", "centreid", "centerid", "centrename", "centername"),
    "patient": ("patient", "patientid"),
    "label": ("label",),
    "mpp": ("mpp", "micronsperpixel"),
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Row:
    """One line of the table. What it leaves empty is None."""

    line: int
    slide: str | None
    centre: str | None = None
    patient: str | None = None
    label: str | None = None
    mpp: float | None = None


@dataclass(frozen=True)
class CohortTable:
    rows: tuple[Row, ...]
    ignored_columns: tuple[str, ...] = ()
    """Headings that mean nothing to stainops, one of which the user may have meant as a missing column."""
    missing_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Header:
    sheet: Sheet
    line: int
    headings: list[str]


def read_table(location: Location) -> CohortTable:
    """Read a CSV, TSV, XLSX or Parquet file, told apart by content. Raises `SetupError`."""
    try:
        if (entry := location.entry()) is None:
            raise SetupError("there is no such file")
        if entry.size > MAX_BYTES:
            raise SetupError(
                f"it is larger than {MAX_BYTES >> 20} MiB; keep only the columns that stainops reads"
            )
        header = _find_header(sheets(location.read()))
        columns = _columns(header)
        return CohortTable(
            rows=tuple(_rows(header, columns)),
            ignored_columns=tuple(
                h for i, h in enumerate(header.headings) if h and i not in columns.values()
            ),
            missing_columns=tuple(name for name in ("centre", "patient", "label") if name not in columns),
        )
    except (SetupError, StorageError) as error:
        raise SetupError(f"cohort table {location}: {error}") from None


def _plain(heading: str) -> str:
    """A heading without its case, its punctuation, or a unit or remark in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading).lower()


def _find_header(candidates: Sequence[Sheet]) -> _Header:
    headers = [header for sheet in candidates if (header := _header_of(sheet))]
    if not headers:
        raise SetupError(
            "no line names the columns; add a header with slide and any of centre, patient, label and mpp"
        )
    if len(names := [repr(header.sheet.name) for header in headers if header.sheet.name]) > 1:
        raise SetupError(
            f"the sheets {' and '.join(names)} each hold a table; join them, or hide all but one"
        )
    return min(headers, key=lambda header: header.line)


def _header_of(sheet: Sheet) -> _Header | None:
    """The first line that names the slide column and another. It leaves the sheet at the next line."""
    with suppress(MisquotedError):
        for number, line in islice(sheet.lines, _HEADER_LINES):
            headings = [cells.text(cell) for cell in line]
            plain = set(map(_plain, headings))
            found = {column for column, spellings in _HEADINGS.items() if plain.intersection(spellings)}
            if "slide" in found and len(found) > 1:
                return _Header(sheet, number, headings)
    return None


def _columns(header: _Header) -> dict[str, int]:
    """Where each known column is."""
    plain = [_plain(heading) for heading in header.headings]
    columns = {}
    for column, spellings in _HEADINGS.items():
        best = next((spelling for spelling in spellings if spelling in plain), None)
        places = [place for place, heading in enumerate(plain) if heading == best]
        if len(places) > 1:
            twins = " and ".join(repr(header.headings[place]) for place in places)
            raise SetupError(f"line {header.line}: {twins} could each be the {column}; rename all but one")
        if places:
            columns[column] = places[0]
    return columns


def _rows(header: _Header, columns: dict[str, int]) -> Iterator[Row]:
    for number, line in header.sheet.lines:
        texts = [cells.text(cell) for cell in line]
        if not any(texts) or texts == header.headings:  # files joined end to end repeat their header
            continue
        try:
            if extra := next(filter(None, texts[len(header.headings) :]), None):
                raise SetupError(
                    f"{extra!r} lies beyond the last column; quote any value that holds the delimiter"
                )
            row = _row(
                number, {column: line[place] for column, place in columns.items() if place < len(line)}
            )
        except SetupError as error:
            raise SetupError(f"line {number}: {error}") from None
        if row != Row(number, None):
            yield row


def _row(number: int, given: dict[str, object]) -> Row:
    slide, centre, patient, label = (
        cells.name(given.get(column), column) for column in ("slide", "centre", "patient", "label")
    )
    return Row(number, slide, centre, patient, label, cells.mpp(given.get("mpp")))
