"""Parsing the cells of a table, and undoing or reporting what spreadsheets and scripts did to them.

`text` turns any cell into a clean string. `name`, `mpp` and `split` parse the columns that stainops uses, and
raise `SetupError` for a corrupted value. `other` parses all other columns, and never raises. `Notation`
settles the cells that cannot be understood without the rest of their column.
"""

import datetime
import math
import re
import unicodedata
from collections import Counter, UserString, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, get_args

from stainops.errors import SetupError
from stainops.notices import notify
from stainops.settings import COARSEST_MPP, FINEST_MPP

_MAGNIFICATIONS = (20, 40, 60)
NOT_TEST = "train/val"
"""The split of a slide that may be drawn for train or val, but is not part of the test set."""
_SPLITS = {
    NOT_TEST: NOT_TEST,
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "tune", "tuning"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "hold-out"), "test"),
}
Use = Literal["name", "label", "target", "event", "other"]
"""The way in which a cell is used. "name" covers every recognised column, except the label.

An "event" is a "target" too, so only its further spellings are listed for it.
"""

# This is every way in which a cell can say that it has no value, with the uses in which it means that.
# The spellings in brackets are those of GDC, TCGA and cBioPortal. As a label, "unknown" may be a class.
_BLANKS: dict[str, tuple[Use, ...]] = {
    r"[-–—]": ("name", "label", "other"),  # `Notation` keeps a dash that is a minus sign.
    r"|n/?a|#n/a|<na>|nan|null|\\n|'--|\[not (available|applicable)\]": get_args(Use),
    r"\?": ("name", "target"),
    r"none": ("name",),  # As an event, such as a recurrence, it says that there was none.
    r"unknown|missing": ("name", "event"),
    r"--|\[(not .*|unknown|discrepancy)\]|not reported": ("target",),
}
_BLANK_FOR = {
    use: re.compile("|".join(spellings for spellings, uses in _BLANKS.items() if use in uses), re.I)
    for use in get_args(Use)
}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u202a\u202c\ufeff"))
_CONTROL = re.compile(r"[\x00-\x1f]")
_TEXT_FORMULA = re.compile(r'="(.*)"')  # Exports write this to keep leading zeros in a spreadsheet.
_FORMULA_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_ROUNDED = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")
_EXACT_DIGITS = 15  # A spreadsheet keeps this many digits of a number.
_MPP = re.compile(r"(\d*[.,]?\d+(?:e[-+]?\d+)?)\s*((?:[uμ]m|microns?)(?:\s*/\s*(?:px|pixel))?|mpp)?", re.I)
_DASHES = frozenset("-–—\u2212")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")  # such as 1.315 or 12.500,5
_KIND = re.compile(
    r"(?P<plus>\d?\++|\+/-|pos|positive)|(?P<whole>-?\d{1,3})|(?P<long>-?\d{4,})"
    rf"|(?P<unclear>{_GROUPED.pattern}|-?[1-9]\d{{0,2}},\d{{3}})|(?P<comma>-?\d+,\d+)|(?P<point>-?\d*\.\d+)",
    re.I,
)
_MINUS = UserString("-")
"""The cell that stands for a dash which means "negative", and so is not blank."""


class Notation:
    """A reader of the cells whose meaning depends on how the rest of the table is written.

    A dash usually means "no value", but is a class in a column that has "+". And "1.315" is 1,315 where
    numbers have decimal commas. `lines` yields the text of every line beneath the header. It is called only
    when such a cell is met.
    """

    def __init__(
        self, headings: Sequence[str], lines: Callable[[], Iterator[list[str]]], delimiter: str | None
    ) -> None:
        self._headings, self._lines, self._delimiter = headings, lines, delimiter
        self._reported: set[int] = set()

    def read(self, cell: object, position: int) -> object:
        """Return a cell of the column at this position, in a form that `name` and `other` understand."""
        value = cell.strip() if isinstance(cell, str) else ""
        if value in _DASHES:
            return _MINUS if "plus" in self._kinds[position] else "-"
        if not ("." in value and _GROUPED.fullmatch(value)):
            return cell
        heading, number = self._headings[position], value.replace(".", "").replace(",", ".")
        if self._has_thousands(position):
            self._report(position, f"the points in {heading!r} mark thousands: {value} is {number}")
            return number
        if self._delimiter == ";" and not any(kinds["point"] for kinds in self._kinds.values()):
            doubt = f"{value} in {heading!r} is taken as a fraction; if it is {number}, remove the points"
            self._report(position, doubt)
        return cell

    def _report(self, position: int, notice: str) -> None:
        """Give a notice, unless this column has had one."""
        if position not in self._reported:
            self._reported.add(position)
            notify(notice)

    def _has_thousands(self, position: int) -> bool:
        """Return whether the points in a column's numbers separate thousands.

        They do if the file has decimal commas. A file with semicolons may happen to have no fractions, so
        there it is enough that the column's other numbers are whole, and that no column has a decimal point.
        """
        own, anywhere = self._kinds[position], set().union(*self._kinds.values())
        if own["point"] or 2 * own["other"] >= own.total():  # Codes among other text are not numbers.
            return False
        if "comma" in anywhere:
            return self._delimiter != "," or "point" not in anywhere
        return self._delimiter == ";" and "whole" in own and "point" not in anywhere

    @cached_property
    def _kinds(self) -> defaultdict[int, Counter[str | None]]:
        """How many values of each kind each column has, as `_KIND` names the kinds."""
        kinds = defaultdict[int, Counter[str | None]](Counter)
        for texts in self._lines():
            for position, value in enumerate(texts):
                if not (is_blank(value, "name") or is_blank(value, "target")):
                    kinds[position][kind.lastgroup if (kind := _KIND.fullmatch(value)) else "other"] += 1
        return kinds


def text(cell: object) -> str:
    """Return a cell as the user sees it, without padding or invisible characters."""
    match cell:
        case None:
            return ""
        case bool():
            return str(cell).upper()
        case float() if math.isfinite(cell):
            return f"{cell:.{_EXACT_DIGITS}g}"
        case bytes():
            cell = cell.decode(errors="backslashreplace")
    shown = str(cell)
    if not shown.isascii():
        shown = unicodedata.normalize("NFC", shown.translate(_INVISIBLE).replace("\xa0", " "))
    shown = shown.rstrip("\0").strip()  # Fixed-width exports pad with NUL.
    return formula[1].strip() if (formula := _TEXT_FORMULA.fullmatch(shown)) else shown


def is_blank(value: str, use: Use) -> bool:
    """Return whether a cell's text, such as "n/a", means "no value" in this use."""
    return bool(_BLANK_FOR[use].fullmatch(value))


def name(cell: object, column: str) -> str | None:
    """Return the text of a cell in a recognised column, such as the patient, or None if it is blank.

    Raises `SetupError` for a formula error, a control character, or an ID that a spreadsheet has turned into
    a date or a rounded number.
    """
    value = text(cell)
    if cell is not _MINUS and is_blank(value, "label" if column == "label" else "name"):
        return None
    if _FORMULA_ERROR.fullmatch(value):
        raise SetupError(f"the {column} is {value!r}; fix the formula, or empty the cell")
    if _CONTROL.search(value):
        raise SetupError(f"the {column} {value[:60]!r} holds a line break or control character; remove it")
    is_date = isinstance(cell, datetime.date | datetime.time | datetime.timedelta)
    if is_date or (column != "mpp" and _ROUNDED.fullmatch(value)):
        became = "a date" if is_date else "a rounded number"
        raise SetupError(
            f"the {column} {value!r} has become {became}; format the column as text and enter it again"
        )
    return value


def other(cell: object) -> str | None:
    """Return the text of a cell in an unrecognised column, or None if it is blank or a formula error."""
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time() and not cell.tzinfo:
        cell = cell.date()
    value = text(cell)
    if cell is _MINUS:
        return value
    return None if is_blank(value, "other") or _FORMULA_ERROR.fullmatch(value) else value


def mpp(cell: object) -> float | None:
    """Parse a scale in µm per pixel, with a decimal point or comma, and with or without its unit."""
    if (value := name(cell, "mpp")) is None:
        return None
    advice = "give µm per pixel (about 0.25 at 40x and 0.5 at 20x)"
    match = _MPP.fullmatch(unicodedata.normalize("NFKC", value))  # NFKC also makes µ a Greek mu.
    if not match or not FINEST_MPP <= (number := float(match[1].replace(",", "."))) <= COARSEST_MPP:
        limits = f"from {FINEST_MPP:g} to {COARSEST_MPP:g}"
        raise SetupError(f"the mpp {value!r} is not a number {limits}; {advice}, or empty the cell")
    if number in _MAGNIFICATIONS and not match[2]:
        raise SetupError(f"the mpp {value!r} looks like a magnification; {advice}, or write '{number:g} µm'")
    return number


def names_a_split(value: str) -> bool:
    """Return whether the text is a known spelling of train, val or test."""
    return value.casefold() in _SPLITS


def split(cell: object) -> str | None:
    """Return "train", "val", "test" or `NOT_TEST` for any known spelling, or None for a blank cell."""
    if (value := name(cell, "split")) is None:
        return None
    if not names_a_split(value):
        raise SetupError(f"the split {value!r} is not train, val or test; correct it, or empty the cell")
    return _SPLITS[value.casefold()]


def canonical_spelling(value: str) -> str:
    """Return a form of a value for comparing it despite differences from typing and spreadsheets.

    Case, spaces, apostrophes, leading zeros, a final full stop and a whole number's ".0" are dropped.
    """
    plain = re.sub(r"[\s'\u2019]", "", unicodedata.normalize("NFKC", value).casefold())
    return re.sub(r"^0+(?=\w)|\.$", "", re.sub(r"^(\d+)\.0$", r"\1", plain))


def unique_spellings(values: Iterable[str]) -> dict[str, str]:
    """Map each canonical spelling to its value, leaving out any that several values share."""
    alike = defaultdict(list)
    for value in values:
        alike[canonical_spelling(value)].append(value)
    return {spelling: values[0] for spelling, values in alike.items() if len(values) == 1}
