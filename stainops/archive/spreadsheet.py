"""A table as people keep one: its header is found, and its columns are known by any of their headings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from stainops.archive import cells
from stainops.archive.sheets import MisquotedError, RawLine, Sheet, sheets
from stainops.errors import SetupError, StorageError
from stainops.storage import Location

MAX_BYTES = 512 << 20
_HEADER_LINES = 100  # among which the header must be
_INDEX = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # the row numbers that pandas and R add

Headings = Mapping[str, Sequence[str]]
"""The spellings of each known column, best first: in lower case, and with letters and digits only."""


class Line(NamedTuple):
    """One line's cells as the file has them; `cells` gives them meaning. Those it lacks are None."""

    number: int
    known: dict[str, object]
    others: dict[str, object]
    """By heading."""


@dataclass(frozen=True)
class Spreadsheet:
    known: dict[str, str]
    """The heading of each known column that the table has."""
    others: tuple[str, ...]
    lines: Iterator[Line]
    unread_sheets: tuple[str, ...]
    """A workbook's other sheets that seem to hold a table."""


@contextmanager
def open_spreadsheet(
    location: Location, title: str, headings: Headings, keys: Sequence[str]
) -> Iterator[Spreadsheet]:
    """Read a CSV, TSV, XLSX or Parquet file, told apart by content.

    Its header names one of the `keys` (best first) and another column. A `SetupError`, from here or from the
    block, begins with the `title` and the location.
    """
    try:
        if (entry := location.entry()) is None:
            raise SetupError("there is no such file")
        if entry.size > MAX_BYTES:
            raise SetupError(f"it is larger than {MAX_BYTES >> 20} MiB; keep only the columns that you need")
        yield _spreadsheet(sheets(location.read()), headings, keys)
    except (SetupError, StorageError) as error:
        raise SetupError(f"{title} {location}: {error}") from None


@contextmanager
def on_line(number: int) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"line {number}: {error}") from None


class _Header(NamedTuple):
    doubt: tuple[bool, int]
    """Whether it has only one known column, as a title may have, and the place of its key."""
    line: int
    texts: list[str]
    body: Sheet


def _spreadsheet(candidates: Sequence[Sheet], headings: Headings, keys: Sequence[str]) -> Spreadsheet:
    headers = [header for sheet in candidates if (header := _header_of(sheet, headings, keys))]
    if not headers:
        raise SetupError(
            f"no line names the columns; add a header with {' or '.join(keys)}, and others such as "
            + ", ".join(column for column in headings if column not in keys)
        )
    header = min(headers, key=lambda header: (header.doubt, header.line))
    if len(rivals := [repr(h.body.name) for h in headers if h.body.name and h.doubt == header.doubt]) > 1:
        raise SetupError(
            f"the sheets {' and '.join(rivals)} each hold a table; join them, or hide all but one"
        )
    with on_line(header.line):
        known = _known_columns(header.texts, headings)
    others = _other_columns(header.texts, set(known.values()))
    return Spreadsheet(
        known={column: header.texts[place] for column, place in known.items()},
        others=tuple(others),
        lines=_lines(header, known, others),
        unread_sheets=tuple(h.body.name for h in headers if h.body.name and h is not header),
    )


def _header_of(sheet: Sheet, headings: Headings, keys: Sequence[str]) -> _Header | None:
    """The first of the sheet's likeliest headers."""
    top, fault = [], None
    try:
        for line in islice(sheet.lines, _HEADER_LINES):
            top.append(line)
    except MisquotedError as error:
        fault = error  # it matters only if this proves to be the right delimiter

    def rest() -> Iterator[RawLine]:
        if fault:
            raise fault
        yield from sheet.lines

    found = []
    for place, (number, row) in enumerate(top, 1):
        texts = [cells.text(cell) for cell in row]
        plain = set(map(_plain, texts))
        known = {column for column, spellings in headings.items() if plain.intersection(spellings)}
        ranks = [rank for rank, key in enumerate(keys) if key in known]
        if ranks and sum(map(bool, texts)) > 1:
            body = Sheet(sheet.name, chain(top[place:], rest()))
            found.append(_Header((len(known) < 2, ranks[0]), number, texts, body))
    return min(found, key=lambda header: header.doubt, default=None)


def _plain(heading: str) -> str:
    """A heading without its case, its punctuation, or a unit or remark in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading).lower()


def _known_columns(texts: Sequence[str], headings: Headings) -> dict[str, int]:
    plain = [_plain(text) for text in texts]
    columns = {}
    for column, spellings in headings.items():
        best = next((spelling for spelling in spellings if spelling in plain), None)
        places = [place for place, heading in enumerate(plain) if heading == best]
        if len(places) > 1:
            twins = " and ".join(repr(texts[place]) for place in places)
            raise SetupError(f"{twins} could each be the {column}; rename all but one")
        if places:
            columns[column] = places[0]
    return columns


def _other_columns(texts: Sequence[str], known: set[int]) -> dict[str, int]:
    """A heading that comes again gets a number: `date`, `date_2`."""
    columns: dict[str, int] = {}
    for place, text in enumerate(texts):
        if place not in known and not _INDEX.fullmatch(text):
            name, count = " ".join(text.split()), 1
            while name in columns or (count > 1 and name in texts):
                count += 1
                name = f"{' '.join(text.split())}_{count}"
            columns[name] = place
    return columns


def _lines(header: _Header, known: dict[str, int], others: dict[str, int]) -> Iterator[Line]:
    width = len(header.texts)
    for number, row in header.body.lines:
        texts = [cells.text(cell) for cell in row]
        if not any(texts) or texts == header.texts:  # files joined end to end repeat their header
            continue
        if extra := next(filter(None, texts[width:]), None):
            raise SetupError(
                f"line {number}: {extra!r} lies beyond the last column; "
                "quote any value that holds the delimiter"
            )
        row = [*row, *[None] * (width - len(row))]
        yield Line(
            number,
            {column: row[place] for column, place in known.items()},
            {heading: row[place] for heading, place in others.items()},
        )
