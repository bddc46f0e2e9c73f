"""The target of a tile index: the column of the cohort table that a model is to predict.

A target is a class, a number, or a survival time with its event. `Target` finds its columns, parses each
slide's cells, and says what the splits are to be balanced on.
"""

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

_MAX_CLASSES = 10  # A column of up to this many distinct whole numbers, such as grades, holds classes.
_ROW_FIELDS = ("label", "centre", "stain")  # These are fields of a slide row; the others are in `columns`.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_EVENTS = {
    True: re.compile(r"1([.,]0+|:.+)?|true|yes|y|dead|deceased|died|event", re.I),
    False: re.compile(r"0([.,]0+|:.+)?|false|no|n|alive|living|censored", re.I),
}


@dataclass(frozen=True)
class Target:
    """The one or two columns of the cohort table that a model predicts. By default it is the label."""

    columns: tuple[str, ...] = ("label",)
    kind: Literal["class", "number", "time and event"] = "class"

    @classmethod
    def parse(cls, text: str, kind: Literal["class", "number"] | None, rows: Sequence[SlideRow]) -> Self:
        """Return the target that `text` names: one heading, or "TIME,EVENT", in upper or lower case.

        Unless `kind` is given, the kind of a single column is inferred from its values in `rows`.
        """
        headings = sorted(
            {name for row in rows for name in (*_ROW_FIELDS, *row.columns) if cell_of(row, name)}
        )
        spelling = {heading.casefold(): heading for heading in headings} | {h: h for h in headings}
        names = [text] if text.casefold() in spelling else [name.strip() for name in text.split(",", 1)]
        columns = tuple(spelling.get(name) or spelling.get(name.casefold(), "") for name in names)
        if not all(columns):
            raise SetupError(
                f"--target: no slide has a value for {names[columns.index('')]!r}; "
                f"the columns are {', '.join(headings)}. A run copies no others unless --keep-columns names "
                "them, "
                "so give it that option and the table, or give the table here with --table"
            )
        if len(columns) == 2:
            return cls(columns, "time and event")
        return cls(columns, kind or _infer_kind({cell for row in rows if (cell := cell_of(row, columns[0]))}))

    def __str__(self) -> str:
        return ",".join(self.columns)

    def cells(self, row: SlideRow) -> dict[str, Any]:
        """Return a slide's `slide_label` for the index and, where they apply, its `value` and `event`."""
        first, *others = cells = [cell_of(row, column) for column in self.columns]
        if self.kind == "class":
            return {"slide_label": first}
        try:
            known = {"value": _parse_number(first)} if first and all(cells) else {}
            if known and others:
                known["event"] = _parse_event(str(others[0]))
                if known["value"] < 0:
                    raise ValueError(f"the time {first!r} is negative; correct it, or empty the cell")
        except ValueError as error:
            raise SetupError(f"--target {self}: for {row.slide_id}, {error}") from None
        return {"slide_label": row.label} | known

    def strata(self, rows: Sequence[SlideRow]) -> dict[str, set[str]]:
        """Return what the splits are balanced on, by source key: the class, the quartile or the event.

        A slide has several values if it occurs in `rows` several times.
        """
        column = {"class": "slide_label", "number": "value", "time and event": "event"}[self.kind]
        values = [
            (row.source_key, value) for row in rows if (value := self.cells(row).get(column)) is not None
        ]
        if self.kind == "number" and len(values) > 1:
            quartiles = statistics.quantiles(value for _, value in values)
            values = [(key, bisect(quartiles, value)) for key, value in values]
        strata: dict[str, set[str]] = {}
        for key, value in values:
            strata.setdefault(key, set()).add(str(value))
        return strata


def cell_of(row: SlideRow, column: str) -> str | None:
    """Return a slide's value in a column, or None if it is empty or a placeholder for unknown."""
    if column in _ROW_FIELDS:
        return getattr(row, column)
    cell = row.columns.get(column)
    return None if not cell or is_blank(cell, "target") else cell


def _infer_kind(values: set[str]) -> Literal["class", "number"]:
    """Return whether a column with these distinct values holds classes or numbers.

    A majority of numbers is enough. A stray word among them then gives an error that names it, instead of
    turning every number into a class.
    """
    numbers = [float(value.replace(",", ".")) for value in values if _NUMBER.fullmatch(value)]
    is_measured = len(numbers) > _MAX_CLASSES or not all(number.is_integer() for number in numbers)
    return "number" if is_measured and 2 * len(numbers) > len(values) else "class"


def _parse_number(cell: str) -> float:
    if _THOUSANDS.fullmatch(cell):
        raise ValueError(f"{cell!r} may be thousands or a fraction; write it with a decimal point or none")
    if not _NUMBER.fullmatch(cell) or not math.isfinite(number := float(cell.replace(",", "."))):
        raise ValueError(f"{cell!r} is not a number; correct it, empty the cell, or give --target-kind class")
    return number


def _parse_event(cell: str) -> bool:
    for happened, spellings in _EVENTS.items():
        if spellings.fullmatch(cell):
            return happened
    raise ValueError(f"the event {cell!r} is neither 1 (it happened) nor 0 (censored); give TIME,EVENT")
