"""The target of a tile index: the column of the cohort table that a model is to predict.

A target is a class, a number, or a survival time with its event. `Target` finds its columns, parses each
slide's cells, and says what the splits are to be balanced on.
"""

import math
import re
import shlex
import statistics
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from stainops.archive.cohort.cells import canonical_spelling, is_blank
from stainops.archive.cohort.naming_rules import sample_type
from stainops.errors import SetupError, counted, quote_first
from stainops.notices import notify
from stainops.store.tables import SlideRow
from stainops.tiles.options import TileOptions

_MAX_CLASSES = 10  # A column of up to this many distinct whole numbers, such as grades, holds classes.
_ROW_FIELDS = ("label", "centre", "stain")  # These are fields of a slide row; the others are in `columns`.
_SAMPLE_TYPE = "sample_type"  # A TCGA barcode gives this column, unless a table does.
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

# A word says by itself whether the event happened. A yes or a no answers the question in the heading.
# The first that fits counts, so that the word in "1:Alive" wins over its number.
_EVENT_WORDS = (
    (True, re.compile(r"(\d: *)?(dead|deceased|died|event)", re.I)),
    (False, re.compile(r"(\d: *)?(alive|living|censored)", re.I)),
    (True, re.compile(r"1:.+")),
    (False, re.compile(r"0:.+")),
)
_ANSWERS = {
    True: re.compile(r"1([.,]0+)?|true|yes|y", re.I),
    False: re.compile(r"0([.,]0+)?|false|no|n", re.I),
}
_ASKS_IF_CENSORED = re.compile(r"(?<!un)(?<!not.)(?<!non.)(?<!not)(?<!non)censor(ed|ship)|cnsr", re.I)
# Under these headings, some people write 1 for the event, and others for its absence.
_ASKS_EITHER_WAY = re.compile(r"[cz]ens|alive|living|surviv(ed|or)|free$|\bno.?event", re.I)
# A heading such as "Status (0=censored)" has a code of its own, unless that only says that 1 is yes.
_HAS_OWN_CODE = re.compile(
    r"\b(1 *[=:](?! *yes\b)|0 *[=:](?! *no\b))|(?<!yes)(?<!yes )= *1|(?<!no)(?<!no )= *0", re.I
)
# These find the heading of each outcome's time, best first. They only help to word an error.
_USUAL_TIMES = {
    True: (r"(day|month|year|time)s?.to.death|death.(day|month|time)",),
    False: (r"(day|month|time).*follow|follow.*(day|month|time)", r"last.(contact|follow)"),
}
_OUTCOMES = {True: "had the event", False: "are censored"}


@dataclass(frozen=True)
class Target:
    """The columns of the cohort table that a model predicts. By default it is the label."""

    columns: tuple[str, ...] = ("label",)
    """One heading, or for survival those of the time and the event.

    If there are three, the first time is that of the event, and the second that of the last follow-up.
    """
    kind: Literal["class", "number", "time and event"] = "class"
    events: frozenset[str] = frozenset()
    """The values that --event gives, in canonical spelling."""

    @classmethod
    def of(cls, options: TileOptions, rows: Sequence[SlideRow]) -> Self:
        """Return the target that the options name, or raise `SetupError` if no slide has a value for it.

        Unless the options give it, the kind of a single column is inferred from its values in `rows`.
        """
        if not (text := options.target):
            return cls()
        known = {
            name for row in rows for name in (*_ROW_FIELDS, _SAMPLE_TYPE, *row.columns) if cell_of(row, name)
        }
        spelling = {heading.casefold(): heading for heading in sorted(known)} | {h: h for h in known}
        names = [text] if text.casefold() in spelling else options.target_headings
        columns = tuple(spelling.get(name) or spelling.get(name.casefold(), "") for name in names)
        if not all(columns):
            raise SetupError(
                f"--target: no slide has a value for {names[columns.index('')]!r}; the columns are "
                f"{', '.join(sorted(known))}. A run copies no others unless --keep-columns names them, "
                "so give it that option and the table, or give the table here with --table"
            )
        for column in dict.fromkeys(columns):
            if twins := sorted(h for h in known if h != column and h.casefold() == column.casefold()):
                notify(
                    f"--target uses {column!r}, and not {quote_first(twins)}, which a table also gave; "
                    "if they are one column, head them alike and give the table again"
                )
        if len(columns) > 1:
            return cls(columns, "time and event", _event_values(options.event, rows, columns[-1]))
        if options.event:
            raise SetupError("--event applies to survival; give --target TIME,EVENT")
        values = {cell for row in rows if (cell := cell_of(row, columns[0]))}
        return cls(columns, options.target_kind or _infer_kind(values))

    def __str__(self) -> str:
        return ",".join(self.columns)

    def cells(self, row: SlideRow) -> dict[str, Any]:
        """Return a slide's `slide_label` for the index and, where they are known, its `value` and `event`."""
        if self.kind == "class":
            return {"slide_label": cell_of(row, self.columns[0])}
        if self.kind == "number":
            known = {"value": self._number(row, self.columns[0])}
        elif (event := self._event(row)) is None or (time := self._time(row, event)) is None:
            known = {}
        else:
            known = {"value": time, "event": event}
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

    def explain(self, rows: Sequence[SlideRow], headings: Sequence[str]) -> str:
        """Return a line that says how the target was read, and give notices of the slides that lack it.

        `headings` are the other columns that the user's tables are known to have. Raises `SetupError` if
        --event fits no value, or if most patients of one outcome would be lost for want of a time.
        """
        is_known = self._event if self.kind == "time and event" else lambda row: cell_of(row, self.columns[0])
        known = {row.slide_id for row in rows if is_known(row) is not None}
        if known and (lacking := [slide_id for slide_id in _ids(rows) if slide_id not in known]):
            fate = (
                "[its|their] tiles have no label"
                if self.kind == "class"
                else "a TileDataset leaves [it|them] out"
            )
            notify(counted(lacking, "slides", f"[has|have] no value for {self.columns[-1]!r}, so {fate}"))
        if self.kind != "time and event":
            return f"The target {self} is taken as a {self.kind}."
        by_outcome = {event: [row for row in rows if self._event(row) is event] for event in _OUTCOMES}
        values = {e: sorted({str(cell_of(r, self.columns[-1])) for r in by_outcome[e]}) for e in by_outcome}
        if self.events and not values[True]:
            raise SetupError(
                f"--event fits no value of {self.columns[-1]!r}: {quote_first(values[False], 10)}"
            )
        if unused := sorted(self.events - set(map(_event_spelling, values[True]))):
            notify(
                f"--event {quote_first(unused)} fits no value of {self.columns[-1]!r}; check its spelling, "
                f"since these count as censored: {quote_first(values[False], 10)}"
            )
        if by_outcome[True] and not by_outcome[False] and len(known) < len(_ids(rows)):
            notify(
                f"no patient is censored; if an empty {self.columns[-1]!r} or a dash means that there was no "
                "event, fill those cells, or all such patients are lost"
            )
        self._check_times(by_outcome, headings)
        counts = (
            f"{_count_patients([row for row in by_outcome[event] if self._time(row, event) is not None]):,} "
            f"patients {words} ({quote_first(values[event], 10) or 'no value'})"
            for event, words in _OUTCOMES.items()
        )
        return f"The target {self} is taken as a time and an event: {' and '.join(counts)}."

    def _event(self, row: SlideRow) -> bool | None:
        """Return whether a slide's patient had the event, or None if that is unknown."""
        heading = self.columns[-1]
        if not (cell := cell_of(row, heading)) or is_blank(cell, "event"):
            return None
        if self.events:
            return _event_spelling(cell) in self.events
        for happened, spellings in _EVENT_WORDS:
            if spellings.fullmatch(cell):
                return happened
        advice = "say which values are events with --event VALUE, and the others count as censored"
        answer = next((answer for answer, spellings in _ANSWERS.items() if spellings.fullmatch(cell)), None)
        if answer is None:
            raise self._error(
                row, f"the event {cell!r} is neither 1 (it happened) nor 0 (censored); {advice}"
            )
        is_reversed = bool(_ASKS_IF_CENSORED.search(heading))
        if _HAS_OWN_CODE.search(heading) or (_ASKS_EITHER_WAY.search(heading) and not is_reversed):
            raise self._error(row, f"{cell!r} under {heading!r} may mean an event or none; {advice}")
        return answer != is_reversed

    def _time(self, row: SlideRow, event: bool) -> float | None:
        """Return the time of a patient with this outcome, or None if it is unknown or negative."""
        time = self._number(row, self.columns[0 if event else -2])
        return None if time is None or time < 0 else time

    def _number(self, row: SlideRow, column: str) -> float | None:
        if (cell := cell_of(row, column)) is None:
            return None
        if _THOUSANDS.fullmatch(cell):
            advice = "write it with a decimal point or none"
            raise self._error(row, f"{cell!r} may be thousands or a fraction; {advice}")
        if not _NUMBER.fullmatch(cell) or not math.isfinite(number := float(cell.replace(",", "."))):
            advice = "correct it, or empty the cell"
            advice += ", or give --target-kind class" if self.kind == "number" else ""
            raise self._error(row, f"{cell!r} is not a number; {advice}")
        return number

    def _error(self, row: SlideRow, fault: str) -> SetupError:
        return SetupError(f"--target {self}: for {row.slide_id}, {fault}")

    def _check_times(self, by_outcome: dict[bool, list[SlideRow]], headings: Sequence[str]) -> None:
        """Give notices of the slides with an outcome and no time, or raise if a column is missing."""
        timeless = {e: [row for row in rows if self._time(row, e) is None] for e, rows in by_outcome.items()}
        for event, rows in timeless.items():
            heading, words = self.columns[0 if event else -2], _OUTCOMES[event]
            lost, total = _count_patients(rows), _count_patients(by_outcome[event])
            is_most_lost = 2 * lost > total
            if is_most_lost and len(self.columns) == 2:
                usual = (name for p in _USUAL_TIMES[event] for name in headings if re.search(p, name, re.I))
                other = next((name for name in usual if name not in self.columns), "OTHER_TIME")
                times = f"{heading},{other}" if not event else f"{other},{heading}"
                raise SetupError(
                    f"--target {self}: {lost:,} of the {total:,} patients who {words} have no {heading!r}, "
                    "and would be lost. Name the time of the event and that of the last follow-up: "
                    f"--target {shlex.quote(f'{times},{self.columns[-1]}')}. "
                    "If there is no second time, name the first twice"
                )
            if is_most_lost and not event and all(self._time(row, True) is not None for row in rows):
                raise SetupError(
                    f"--target {self}: most patients who {words} have no {heading!r}, but have the other "
                    "time; give the time of the event first, and then that of the last follow-up"
                )
            if rows:
                notify(
                    f"{counted(_ids(rows), 'slides', '[is|are]')} among those of patients who {words}, but "
                    f"whose {heading!r} is empty or negative; a TileDataset leaves such slides out"
                )


def cell_of(row: SlideRow, column: str) -> str | None:
    """Return a slide's value in a column, or None if it is empty or a placeholder for unknown."""
    if column in _ROW_FIELDS:
        return getattr(row, column)
    cell = row.columns.get(column) or (sample_type(row.path) if column == _SAMPLE_TYPE else None)
    return None if not cell or is_blank(cell, "target") else cell


def _event_spelling(value: str) -> str:
    return canonical_spelling(re.sub(r",0+$", "", value))


def _event_values(given: Sequence[str], rows: Sequence[SlideRow], column: str) -> frozenset[str]:
    """Return the spellings of the values of --event. One with commas is a list, unless a cell has it."""
    present = {_event_spelling(cell) for row in rows if (cell := cell_of(row, column))}
    lists = ([value] if _event_spelling(value) in present else value.split(",") for value in given)
    return frozenset(_event_spelling(value) for values in lists for value in values)


def _ids(rows: Sequence[SlideRow]) -> list[str]:
    return list(dict.fromkeys(row.slide_id for row in rows))


def _count_patients(rows: Sequence[SlideRow]) -> int:
    return len({row.patient or row.slide_id for row in rows})


def _infer_kind(values: set[str]) -> Literal["class", "number"]:
    """Return whether a column with these distinct values holds classes or numbers.

    A majority of numbers is enough. A stray word among them then gives an error that names it, instead of
    turning every number into a class.
    """
    numbers = [float(value.replace(",", ".")) for value in values if _NUMBER.fullmatch(value)]
    is_measured = len(numbers) > _MAX_CLASSES or not all(number.is_integer() for number in numbers)
    return "number" if is_measured and 2 * len(numbers) > len(values) else "class"
