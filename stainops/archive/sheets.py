"""The cells of a CSV, TSV, Excel or Parquet file, before any meaning is given to them."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from stainops.errors import SetupError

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
        for cells in reader:
            yield number, list(cells)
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
