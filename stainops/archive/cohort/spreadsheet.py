"""Reading a CSV, TSV, Excel or Parquet file as a table with a header.

The file is first read as one or more grids of raw cells: a workbook's sheets, or text split at each possible
delimiter. `open_spreadsheet` then picks the grid and line that look most like a header, and finds the known
columns by any of their headings. The `cells` module parses the values.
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

_MAX_CELLS = 50_000_000  # Every cell up to a worksheet's last is held in memory.

_RawLine = tuple[int, list[object]]
"""A row's number as the user's editor shows it, and its cells."""

_MAX_BYTES = 512 << 20
_HEADER_LINES = 100  # The header must be among this many first lines.
_INDEX_HEADING = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # pandas and R add row numbers under these.

Headings = Mapping[str, Sequence[str]]
"""The headings of each known column, best first, in lower case and with only letters and digits."""


class Line(NamedTuple):
    """One line of a table, with its cells still unparsed. The cells that it lacks are None."""

    number: int
    known: dict[str, object]
    """The cells of the known columns, by the column's standard name."""
    others: dict[str, object]
    """The cells of the other columns, by heading."""


@dataclass(frozen=True)
class Spreadsheet:
    """A table whose header has been found. Its `lines` are read lazily, and only once."""

    known: dict[str, str]
    """The heading of each known column that the table has."""
    others: tuple[str, ...]
    """The headings of the other columns."""
    lines: Iterator[Line]
    unread_sheets: tuple[str, ...]
    """The names of a workbook's other sheets that seem to hold a table."""


@contextmanager
def open_spreadsheet(
    location: Location, title: str, headings: Headings, keys: Sequence[str]
) -> Iterator[Spreadsheet]:
    """Open a CSV, TSV, XLSX or Parquet file, whose format is recognised by content.

    Its header must name one of the columns in `keys`, best first, and at least one other column. Any
    `SetupError`, also from the `with` block, is prefixed with `title` and the location.
    """
    try:
        if (entry := location.entry()) is None:
            raise SetupError("there is no such file")
        if entry.size > _MAX_BYTES:
            raise SetupError(f"it is larger than {_MAX_BYTES >> 20} MiB; keep only the columns that you need")
        yield _find_table(_read_sheets(location.read()), headings, keys)
    except (SetupError, StorageError) as error:
        raise SetupError(f"{title} {location}: {error}") from None


@contextmanager
def on_line(number: int) -> Iterator[None]:
    """Prefix the line number to any `SetupError` that the `with` block raises."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"line {number}: {error}") from None


class _QuotingError(SetupError):
    """An error for text that has a stray quotation mark, or was split at the wrong delimiter."""


@dataclass(frozen=True)
class _Sheet:
    """One grid of cells. `lines` is lazy, and raises `SetupError` where the file is malformed."""

    name: str | None
    """The name of a workbook's sheet, or None for any other format."""
    lines: Iterator[_RawLine]


class _Header(NamedTuple):
    """A line that may be a table's header, and the lines beneath it."""

    rank: tuple[bool, int]
    """A sort key that puts the likeliest header first.

    It holds whether the line names only one known column, as a title may, and its key column's rank.
    """
    line: int
    texts: list[str]
    body: _Sheet


def _read_sheets(content: bytes) -> list[_Sheet]:
    """Return the grids that a file may hold: a workbook's visible sheets, or text split at each delimiter.

    A Parquet file has only one.
    """
    if content.startswith(_PARQUET):
        return [_Sheet(None, _parquet_lines(content))]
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
    return [_Sheet(None, _text_lines(text, delimiter)) for delimiter in _DELIMITERS]


def _text_lines(text: str, delimiter: str) -> Iterator[_RawLine]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = 1
    try:
        for row in reader:
            yield number, list(row)
            number = reader.line_num + 1
    except csv.Error as error:
        raise _QuotingError(
            f"line {number} has a stray quotation mark ({error}); close or remove it"
        ) from None


def _parquet_lines(content: bytes) -> Iterator[_RawLine]:
    import pyarrow as pa

    from stainops.storage.parquet import open_parquet

    def values(column: pa.Array) -> list[object]:
        # Widening a float32 to a Python float would turn 0.2527 into 0.252700001.
        return (column.cast(pa.string()) if column.type == pa.float32() else column).to_pylist()

    try:
        file = open_parquet(content)
        yield 0, file.schema_arrow.names
        batches = file.iter_batches(use_threads=False)
        rows = (row for batch in batches for row in zip(*map(values, batch.columns), strict=True))
        yield from enumerate(map(list, rows), 1)
    except (pa.ArrowException, OSError, OverflowError) as error:
        raise SetupError(f"it is a damaged Parquet file ({error}); write it again") from None


def _worksheets(content: bytes) -> list[_Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    def lines(name: str) -> Iterator[_RawLine]:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        grid: list[list[object]] = [list(row) for row in sheet.to_python(skip_empty_area=False)]
        # A value merged down several rows, such as the patient of several slides, applies to each of them.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in grid[top + 1 : bottom + 1]:
                row[left : left + 1] = grid[top][left : left + 1]
        return enumerate(grid, 1)

    try:
        _check_extent(content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        return [
            _Sheet(sheet.name, lines(sheet.name))
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise SetupError(f"it cannot be opened ({error}); save it as XLSX, with no password") from None


def _check_extent(content: bytes) -> None:
    """Raise if an XLSX sheet is too large to load. One stray cell can cost hundreds of gigabytes."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as parts:
        for name in parts.namelist():
            with parts.open(name) as part:
                last = _LAST_CELL.search(part.read(4096))
            if last:
                columns = sum(
                    26**position * (letter - ord("@")) for position, letter in enumerate(last[1][::-1])
                )
                if columns * int(last[2]) > _MAX_CELLS:
                    cell = (last[1] + last[2]).decode()
                    raise SetupError(f"a sheet reaches to cell {cell}; delete the unused rows and columns")


def _find_table(candidates: Sequence[_Sheet], headings: Headings, keys: Sequence[str]) -> Spreadsheet:
    """Return the table under the likeliest header in any of the grids."""
    headers = [header for sheet in candidates if (header := _find_header(sheet, headings, keys))]
    if not headers:
        raise SetupError(
            f"no line names the columns; add a header with {' or '.join(keys)}, and others such as "
            + ", ".join(column for column in headings if column not in keys)
        )
    header = min(headers, key=lambda header: (header.rank, header.line))
    if len(tied := [repr(h.body.name) for h in headers if h.body.name and h.rank == header.rank]) > 1:
        raise SetupError(f"the sheets {' and '.join(tied)} each hold a table; join them, or hide all but one")
    with on_line(header.line):
        known = _known_columns(header.texts, headings)
    others = _other_columns(header.texts, set(known.values()))
    return Spreadsheet(
        known={column: header.texts[position] for column, position in known.items()},
        others=tuple(others),
        lines=_lines(header, known, others),
        unread_sheets=tuple(h.body.name for h in headers if h.body.name and h is not header),
    )


def _find_header(sheet: _Sheet, headings: Headings, keys: Sequence[str]) -> _Header | None:
    """Return the likeliest header among a sheet's first lines, or None. The earliest wins a tie."""
    top, fault = [], None
    try:
        for line in islice(sheet.lines, _HEADER_LINES):
            top.append(line)
    except _QuotingError as error:
        fault = error  # It is raised only if this proves to be the right delimiter.

    def rest() -> Iterator[_RawLine]:
        if fault:
            raise fault
        yield from sheet.lines

    found = []
    for position, (number, row) in enumerate(top, 1):
        texts = [cells.text(cell) for cell in row]
        plain = set(map(_simplify_heading, texts))
        known = {column for column, spellings in headings.items() if plain.intersection(spellings)}
        ranks = [rank for rank, key in enumerate(keys) if key in known]
        if ranks and sum(map(bool, texts)) > 1:
            body = _Sheet(sheet.name, chain(top[position:], rest()))
            found.append(_Header((len(known) < 2, ranks[0]), number, texts, body))
    return min(found, key=lambda header: header.rank, default=None)


def _simplify_heading(heading: str) -> str:
    """Return a heading in lower case, without punctuation or a unit or remark in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading).lower()


def _known_columns(texts: Sequence[str], headings: Headings) -> dict[str, int]:
    """Return the position in the header of each known column that it has."""
    plain = [_simplify_heading(text) for text in texts]
    columns = {}
    for column, spellings in headings.items():
        best = next((spelling for spelling in spellings if spelling in plain), None)
        positions = [position for position, heading in enumerate(plain) if heading == best]
        if len(positions) > 1:
            duplicates = " and ".join(repr(texts[position]) for position in positions)
            raise SetupError(f"{duplicates} could each be the {column}; rename all but one")
        if positions:
            columns[column] = positions[0]
    return columns


def _other_columns(texts: Sequence[str], known: set[int]) -> dict[str, int]:
    """Return the position of each other column by its heading. Repeats are numbered: `date`, `date_2`."""
    columns: dict[str, int] = {}
    for position, text in enumerate(texts):
        if position not in known and not _INDEX_HEADING.fullmatch(text):
            heading = " ".join(text.split())
            name, count = heading, 1
            while name in columns or (count > 1 and name in texts):
                count += 1
                name = f"{heading}_{count}"
            columns[name] = position
    return columns


def _lines(header: _Header, known: dict[str, int], others: dict[str, int]) -> Iterator[Line]:
    """Yield the lines beneath a header, skipping empty ones."""
    width = len(header.texts)
    for number, row in header.body.lines:
        texts = [cells.text(cell) for cell in row]
        if not any(texts) or texts == header.texts:  # Concatenated files repeat their header.
            continue
        if extra := next(filter(None, texts[width:]), None):
            raise SetupError(
                f"line {number}: {extra!r} is beyond the last column; "
                "quote any value that holds the delimiter"
            )
        row = [*row, *[None] * (width - len(row))]
        yield Line(
            number,
            {column: row[position] for column, position in known.items()},
            {heading: row[position] for heading, position in others.items()},
        )
