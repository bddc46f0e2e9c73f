"""The cells of a CSV, TSV, Excel or Parquet file, before any meaning is given to them.

A table as people keep one: its header is found, and its columns are known by any of their headings.
"""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from stainops.archive.cohort import cells
from stainops.errors import SetupError, StorageError
from stainops.storage import Location

_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # XLSX, XLS
_DELIMITERS = ",;\t|"
_LAST_CELL = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')

MAX_CELLS = 50_000_000  # of a worksheet, up to its last cell: all of them are held in memory

RawLine = tuple[int, list[object]]
"""A row's number as the user's editor shows it, and its cells."""


class MisquotedError(SetupError):
    """Text has a stray quotation mark, or was split at the wrong delimiter."""


@dataclass(frozen=True)
class Sheet:
    """One grid of cells. `lines` is lazy, and raises `SetupError` where the file is malformed."""

    name: str | None
    """Only a workbook's sheets have names."""
    lines: Iterator[RawLine]


def sheets(content: bytes) -> list[Sheet]:
    """Each grid that a file may hold: a workbook's visible sheets, or text split at each delimiter."""
    if content.startswith(_PARQUET):
        return [Sheet(None, _parquet_lines(content))]
    if content.startswith(_WORKBOOKS):
        return _worksheets(content)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SetupError(
            f"line {line} is not UTF-8 text (Excel writes plain CSV as Windows-1252, and Unicode Text as "
            'UTF-16); save the table as "CSV UTF-8" or as XLSX'
        ) from None
    return [Sheet(None, _text_lines(text, delimiter)) for delimiter in _DELIMITERS]


def _text_lines(text: str, delimiter: str) -> Iterator[RawLine]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = 1
    try:
        for row in reader:
            yield number, list(row)
            number = reader.line_num + 1
    except csv.Error as error:
        raise MisquotedError(
            f"line {number} has a stray quotation mark ({error}); close or remove it"
        ) from None


def _parquet_lines(content: bytes) -> Iterator[RawLine]:
    import pyarrow as pa

    from stainops.storage.parquet import open_parquet

    def values(column: pa.Array) -> list[object]:
        # Widened, a float32 0.2527 would be 0.252700001.
        return (column.cast(pa.string()) if column.type == pa.float32() else column).to_pylist()

    try:
        file = open_parquet(content)
        yield 0, file.schema_arrow.names
        batches = file.iter_batches(use_threads=False)
        rows = (row for batch in batches for row in zip(*map(values, batch.columns), strict=True))
        yield from enumerate(map(list, rows), 1)
    except (pa.ArrowException, OSError, OverflowError) as error:
        raise SetupError(f"it is a damaged Parquet file ({error}); write it again") from None


def _worksheets(content: bytes) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    def lines(name: str) -> Iterator[RawLine]:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        grid: list[list[object]] = [list(row) for row in sheet.to_python(skip_empty_area=False)]
        # A value merged down several rows, such as the patient of several slides, holds for each of them.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in grid[top + 1 : bottom + 1]:
                row[left : left + 1] = grid[top][left : left + 1]
        return enumerate(grid, 1)

    try:
        _check_extent(content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        return [
            Sheet(sheet.name, lines(sheet.name))
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise SetupError(f"it cannot be opened ({error}); save it as XLSX, with no password") from None


def _check_extent(content: bytes) -> None:
    """One stray cell in the far corner of an XLSX sheet would cost hundreds of gigabytes."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as parts:
        for name in parts.namelist():
            with parts.open(name) as part:
                last = _LAST_CELL.search(part.read(4096))
            if last:
                columns = sum(26**place * (letter - ord("@")) for place, letter in enumerate(last[1][::-1]))
                if columns * int(last[2]) > MAX_CELLS:
                    cell = (last[1] + last[2]).decode()
                    raise SetupError(f"a sheet reaches to cell {cell}; delete the unused rows and columns")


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
