"""A column of the cohort table as what a model predicts: a class, a number, or a time and an event."""

import math
import re
import statistics
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from stainops.archive.cohort.cells import is_blank
from stainops.errors import SetupError
from stainops.store.tables import SlideRow

_MOST_CLASSES = 10  # that whole numbers are taken for, as grades are
_OWN_COLUMNS = ("label", "centre", "stain")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_EVENTS = {
    True: re.compile(r"1([.,]0+|:.+)?|true|yes|y|dead|deceased|died|event", re.I),
    False: re.compile(r"0([.,]0+|:.+)?|false|no|n|alive|living|censored", re.I),
}


@dataclass(frozen=True)
class Target:
    columns: tuple[str, ...] = ("label",)
    kind: Literal["class", "number", "time and event"] = "class"

    @classmethod
    def of(cls, text: str, kind: Literal["class", "number"] | None, rows: Sequence[SlideRow]) -> Self:
        """From one heading, or two with a comma between, in any case."""
        headings = sorted(
            {name for row in rows for name in (*_OWN_COLUMNS, *row.columns) if _cell(row, name)}
        )
        spelling = {heading.casefold(): heading for heading in headings} | {h: h for h in headings}
        names = [text] if text.casefold() in spelling else [name.strip() for name in text.split(",", 1)]
        columns = tuple(spelling.get(name) or spelling.get(name.casefold(), "") for name in names)
        if not all(columns):
            raise SetupError(
                f"--target: no slide has a value for {names[columns.index('')]!r}; "
                f"the columns are {', '.join(headings)}"
            )
        if len(columns) == 2:
            return cls(columns, "time and event")
        return cls(columns, kind or _kind({cell for row in rows if (cell := _cell(row, columns[0]))}))

    def __str__(self) -> str:
        return ",".join(self.columns)

    def cells(self, row: SlideRow) -> dict[str, Any]:
        """A slide's `slide_label`, `value` and `event` in the index."""
        first, *others = cells = [_cell(row, column) for column in self.columns]
        if self.kind == "class":
            return {"slide_label": first}
        try:
            known = {"value": _number(first)} if first and all(cells) else {}
            if known and others:
                known["event"] = _event(str(others[0]))
                if known["value"] < 0:
                    raise ValueError(f"the time {first!r} is negative; correct it, or empty the cell")
        except ValueError as error:
            raise SetupError(f"--target {self}: for {row.slide_id}, {error}") from None
        return {"slide_label": row.label} | known

    def strata(self, rows: Sequence[SlideRow]) -> dict[str, set[str]]:
        """What splits are balanced on, by key: the class, the number's quartile, or the event."""
        column = {"class": "slide_label", "number": "value", "time and event": "event"}[self.kind]
        values = [(row.key, value) for row in rows if (value := self.cells(row).get(column)) is not None]
        if self.kind == "number" and len(values) > 1:
            quartiles = statistics.quantiles(value for _, value in values)
            values = [(key, bisect(quartiles, value)) for key, value in values]
        strata: dict[str, set[str]] = {}
        for key, value in values:
            strata.setdefault(key, set()).add(str(value))
        return strata


def _cell(row: SlideRow, column: str) -> str | None:
    if column in _OWN_COLUMNS:
        return getattr(row, column)
    cell = row.columns.get(column)
    return None if not cell or is_blank(cell, "target") else cell


def _kind(values: set[str]) -> Literal["class", "number"]:
    """A stray word among many numbers is then refused by name, and does not turn them all into classes."""
    numbers = [float(value.replace(",", ".")) for value in values if _NUMBER.fullmatch(value)]
    is_measured = len(numbers) > _MOST_CLASSES or not all(number.is_integer() for number in numbers)
    return "number" if is_measured and 2 * len(numbers) > len(values) else "class"


def _number(cell: str) -> float:
    if _THOUSANDS.fullmatch(cell):
        raise ValueError(f"{cell!r} may be thousands or a fraction; write it with a decimal point or none")
    if not _NUMBER.fullmatch(cell) or not math.isfinite(number := float(cell.replace(",", "."))):
        raise ValueError(f"{cell!r} is not a number; correct it, empty the cell, or give --target-kind class")
    return number


def _event(cell: str) -> bool:
    for happened, spellings in _EVENTS.items():
        if spellings.fullmatch(cell):
            return happened
    raise ValueError(f"the event {cell!r} is neither 1 (it happened) nor 0 (censored); give TIME,EVENT")
