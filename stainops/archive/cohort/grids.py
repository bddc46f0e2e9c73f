"""Reading a CSV, TSV, Excel or Parquet file as grids of raw cells.

A workbook gives a grid for each sheet, and text gives one for each possible delimiter. The `spreadsheet`
module decides which of them holds the table.
"""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice

from stainops.archive.cohort import cells
from stainops.errors import SetupError, StorageError
from stainops.storage import Location

_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # XLSX, XLS
_DELIMITERS = ",;\t|"
_LAST_CELL = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')

_MAX_BYTES = 512 << 20
_MAX_CELLS = 50_000_000  # Every cell up to a worksheet's last is held in memory.
_HEADER_LINES = 100  # The header must be among this many first lines.

RawLine = tuple[int, list[object]]
"""A row's number as the user's editor shows it, and its cells."""


@dataclass(frozen=True)
class Grid:
    """One grid of cells."""

    lines: Callable[[], Iterator[RawLine]]
    """A function that yields the lines from the top, and raises `SetupError` where the file is malformed."""
    sheet: str | None = None
    """The name of a workbook's sheet, or None for any other format."""
    is_hidden: bool = False
    delimiter: str | None = None
    """The character that text was split at, or None for any other format."""

    def texts(self) -> Iterator[list[str]]:
        """Yield the text of each line's cells, until the text cannot be split at this delimiter."""
        with suppress(_QuotingError):  # It is reported by `lines`, if this proves to be the right delimiter.
            yield from (list(map(cells.text, row)) for _, row in self.lines())

    @cached_property
    def top(self) -> list[list[str]]:
        """The text of the first lines, among which the header must be."""
        return list(islice(self.texts(), _HEADER_LINES))


@contextmanager
def open_grids(location: Location, title: str, sheets: Sequence[str] = ()) -> Iterator[list[Grid]]:
    """Open a file, whose format is recognised by content, and yield its grids.

    A workbook gives those of `sheets` that it has or, if it has none, all its visible sheets. Any
    `SetupError`, also from the `with` block, is prefixed with `title` and the location.
    """
    try:
        if (entry := location.entry()) is None:
            raise SetupError("there is no such file")
        if entry.size > _MAX_BYTES:
            raise SetupError(f"it is larger than {_MAX_BYTES >> 20} MiB; keep only the columns that you need")
        grids = _read_grids(location.read())
        named = [grid for grid in grids if is_among(grid.sheet, sheets)]
        yield named or [grid for grid in grids if not grid.is_hidden]
    except (SetupError, StorageError) as error:
        raise SetupError(f"{title} {location}: {error}") from None


def is_among(name: str | None, typed: Sequence[str]) -> bool:
    """Return whether a heading or a sheet's name is one that the user typed, apart from case and spacing."""
    words = [cells.text(text).casefold().split() for text in (name, *typed)]
    return name is not None and words[0] in words[1:]


class _QuotingError(SetupError):
    """An error for text that has a stray quotation mark, or was split at the wrong delimiter."""


def _read_grids(content: bytes) -> list[Grid]:
    if content.startswith(_PARQUET):
        return [Grid(partial(_parquet_lines, content))]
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
    return [Grid(partial(_text_lines, text, delimiter), delimiter=delimiter) for delimiter in _DELIMITERS]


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
        raise _QuotingError(
            f"line {number} has a stray quotation mark ({error}); close or remove it"
        ) from None


def _parquet_lines(content: bytes) -> Iterator[RawLine]:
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


def _worksheets(content: bytes) -> list[Grid]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    @contextmanager
    def reporting_damage() -> Iterator[None]:
        try:
            yield
        except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise SetupError(f"it cannot be opened ({error}); save it as XLSX, with no password") from None

    @cache
    def rows(name: str) -> list[list[object]]:
        with reporting_damage():
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        grid: list[list[object]] = [list(row) for row in sheet.to_python(skip_empty_area=False)]
        # A value merged down several rows, such as the patient of several slides, applies to each of them.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in grid[top + 1 : bottom + 1]:
                row[left : left + 1] = grid[top][left : left + 1]
        return grid

    def lines(name: str) -> Iterator[RawLine]:
        return enumerate(rows(name), 1)

    with reporting_damage():
        _check_extent(content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    return [
        Grid(partial(lines, sheet.name), sheet.name, is_hidden=sheet.visible != SheetVisibleEnum.Visible)
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet
    ]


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
