"""Finding the table in a file: its header, and the role of each column.

`open_spreadsheet` picks the grid and the line that look most like a header. A column gets its role from
--column, or else from its heading. The `keys` module can also find a key column by its values, and the
`cells` module parses the values.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import NamedTuple, Self

from stainops.archive.cohort import cells
from stainops.archive.cohort.grids import Grid, is_among, open_grids
from stainops.errors import SetupError, quote_first
from stainops.storage import Location

_INDEX_HEADING = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # pandas and R add row numbers under these.
_FULL_SHARE = 0.75  # A header has at least this share of the cells of the fullest line. A title has fewer.

Headings = Mapping[str, Sequence[str]]
"""The usual headings of each role, best first, in lower case and with only letters and digits."""


class Choices(NamedTuple):
    """What the user has said about the layout of their tables."""

    columns: tuple[str, ...] = ()
    """The values of --column, as ROLE=HEADING. For each role, the last heading that a table has counts."""
    sheets: tuple[str, ...] = ()

    def updated(self, given: "Choices") -> "Choices":
        """Return these choices after a command's own, which replace what was said of the same headings."""
        pairs = given.pairs()
        kept = [
            (role, heading)
            for role, heading in self.pairs()
            if (role, "") not in pairs and not is_among(heading, [new for _, new in pairs])
        ]
        columns = tuple(f"{role}={heading}" for role, heading in (*kept, *pairs) if heading)
        return Choices(columns, tuple(filter(None, given.sheets or self.sheets)))

    def pairs(self) -> list[tuple[str, str]]:
        """Return the (role, heading) of each --column."""
        return [(role, heading) for role, _, heading in (text.partition("=") for text in self.columns)]


NO_CHOICES = Choices()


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
    """The heading of the column that has each role."""
    others: tuple[str, ...]
    """The headings of the other columns."""
    lines: Iterator[Line]
    unread_sheets: tuple[str, ...]
    """The names of a workbook's other sheets that seem to hold a table."""
    sheet: str | None = None
    """The name of the workbook's sheet that holds this table."""


@dataclass(frozen=True)
class Candidate:
    """A line of a grid that may be the header of the table."""

    grid: Grid
    row: int
    """The line's position in the grid."""
    named: dict[str, list[int]]
    """The positions of the columns whose headings are usual for each role, best first."""
    chosen: dict[str, list[int]]
    """The positions of the columns that --column gives each role, or the role "other"."""
    key: tuple[str, int] | None = None
    """The role and position of the key column, if it was found by its values."""
    matched: int = 0
    """The number of slides that the key column's values lead to, if they were counted."""

    @property
    def texts(self) -> list[str]:
        return self.grid.top[self.row]

    @property
    def roles(self) -> dict[str, int]:
        """The position of the column that has each role."""
        roles = {role: positions[0] for role, positions in (self.named | self.chosen).items()}
        roles.pop("other", None)
        return roles | dict([self.key] if self.key else [])

    @cached_property
    def columns(self) -> list[tuple[str, ...]]:
        """The text of each column's cells, beneath the header."""
        columns = zip_longest(self.texts, *self.body(), fillvalue="")
        return [column[1:] for column in islice(columns, len(self.texts))]

    def body(self) -> Iterator[list[str]]:
        """Yield the text of each line beneath the header."""
        return islice(self.grid.texts(), self.row + 1, None)

    def with_key(self, role: str, position: int, matched: int) -> Self:
        return replace(self, key=(role, position), matched=matched)


@contextmanager
def open_spreadsheet(
    location: Location, title: str, headings: Headings, keys: Sequence[str], choices: Choices = NO_CHOICES
) -> Iterator[Spreadsheet]:
    """Open a CSV, TSV, XLSX or Parquet file, and yield its table as `find_table` finds it.

    Any `SetupError`, also from the `with` block, is prefixed with `title` and the location.
    """
    with open_grids(location, title, choices.sheets) as grids:
        yield find_table(grids, headings, keys, choices)


def find_table(
    grids: Sequence[Grid],
    headings: Headings,
    keys: Sequence[str],
    choices: Choices,
    find_key: Callable[[Candidate], Candidate] = lambda candidate: candidate,
) -> Spreadsheet:
    """Return the table under the likeliest header in any of the grids, or raise `SetupError`.

    The table must have a column with one of the roles in `keys`, best first, and at least one other column.
    `find_key` may find that column by its values.
    """

    def rank(candidate: Candidate) -> tuple[bool, bool, int]:
        may_be_title = not candidate.matched and len(candidate.roles) < 2
        return not candidate.matched, may_be_title, [key in candidate.roles for key in keys].index(True)

    candidates = [found for grid in grids if (found := _find_header(grid, headings, keys, choices))]
    if named := [found for found in candidates if found.grid.delimiter and found.roles.keys() & keys]:
        candidates = named  # A usual heading shows which delimiter is the right one.
    if not (tables := [found for found in map(find_key, candidates) if found.roles.keys() & keys]):
        raise _no_key_error(candidates, keys)
    table = min(tables, key=lambda found: (rank(found), found.row))
    if len(tied := [str(t.grid.sheet) for t in tables if t.grid.sheet and rank(t) == rank(table)]) > 1:
        raise SetupError(f"the sheets {quote_first(tied, 10)} each hold a table; choose with --sheet NAME")
    known = table.roles
    for role, position in known.items():
        _require_one_column(table, role, position)
    others = _other_columns(table.texts, set(known.values()))
    return Spreadsheet(
        known={role: table.texts[position] for role, position in known.items()},
        others=tuple(others),
        lines=_lines(table, known, others),
        unread_sheets=tuple(t.grid.sheet for t in tables if t.grid.sheet and t is not table),
        sheet=table.grid.sheet,
    )


@contextmanager
def on_line(number: int) -> Iterator[None]:
    """Prefix the line number to any `SetupError` that the `with` block raises."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"line {number}: {error}") from None


def _find_header(grid: Grid, headings: Headings, keys: Sequence[str], choices: Choices) -> Candidate | None:
    """Return the likeliest header among a grid's first lines, or None if no line has two cells.

    It is the line that names the key and another role. Failing that, it is the first line that is full.
    """
    filled = [sum(map(bool, texts)) for texts in grid.top]
    fullest = max(filled, default=0)

    def rank(found: Candidate) -> tuple[bool, int, bool, bool]:
        ranks = [rank for rank, key in enumerate(keys) if key in found.roles]
        is_clear = bool(ranks) and len(found.roles) > 1
        is_full = len(found.texts) >= fullest and filled[found.row] >= min(_FULL_SHARE * fullest, fullest - 1)
        return not is_clear, ranks[0] if is_clear else 0, not (is_full or found.chosen), not ranks

    lines = (_with_roles(grid, row, headings, choices) for row, count in enumerate(filled) if count > 1)
    return min(lines, key=rank, default=None)


def _with_roles(grid: Grid, row: int, headings: Headings, choices: Choices) -> Candidate:
    """Return a line as a candidate for the header, with the roles that its cells would give the columns."""
    texts, chosen = grid.top[row], dict[str, list[int]]()
    for role, heading in choices.pairs():
        positions = [position for position, text in enumerate(texts) if is_among(text, [heading])]
        if positions and role == "other":
            chosen[role] = chosen.get(role, []) + positions
        elif positions and role in headings:
            chosen[role] = [position for position in positions if texts[position] == heading] or positions
    taken = {position for positions in chosen.values() for position in positions}
    plain = {
        position: _simplify_heading(text) for position, text in enumerate(texts) if position not in taken
    }
    named = {
        role: [position for usual in spellings for position, text in plain.items() if text == usual]
        for role, spellings in headings.items()
    }
    return Candidate(grid, row, {role: positions for role, positions in named.items() if positions}, chosen)


def _simplify_heading(heading: str) -> str:
    """Return a heading in lower case, without punctuation or a unit or remark in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading).lower()


def _require_one_column(table: Candidate, role: str, position: int) -> None:
    """Raise if another column's heading gives it an equal claim to this role."""
    heading = _simplify_heading(table.texts[position])
    rivals = [table.texts[other] for other in (table.named | table.chosen).get(role, ())]
    if len(equals := [repr(text) for text in rivals if _simplify_heading(text) == heading]) > 1:
        raise SetupError(
            f"{' and '.join(equals)} could each be the {role}; rename one, or give --column {role}=HEADING"
        )


def _no_key_error(candidates: Sequence[Candidate], keys: Sequence[str]) -> SetupError:
    wanted = " or the ".join(keys)
    if not candidates:
        return SetupError(f"it has no line with two columns; it needs the {wanted}, and one more")
    headings = list(filter(None, min(candidates, key=lambda candidate: candidate.row).texts))
    return SetupError(
        f"no column is clearly the {wanted}, among {quote_first(headings, 30)}. If those are its headings, "
        f"give --column {keys[0]}=HEADING, or head the column {keys[0]!r}; if not, add a header"
    )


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


def _lines(table: Candidate, known: dict[str, int], others: dict[str, int]) -> Iterator[Line]:
    """Yield the lines beneath a header, skipping empty ones."""
    width = len(table.texts)
    notation = cells.Notation(table.texts, table.body, table.grid.delimiter)
    for number, row in islice(table.grid.lines(), table.row + 1, None):
        texts = [cells.text(cell) for cell in row]
        if not any(texts) or texts == table.texts:  # Concatenated files repeat their header.
            continue
        if extra := next(filter(None, texts[width:]), None):
            raise SetupError(
                f"line {number}: {extra!r} is beyond the last column; "
                "quote any value that holds the delimiter"
            )
        row = [*row, *[None] * (width - len(row))]
        line = Line(
            number,
            {role: row[position] for role, position in known.items()},
            {heading: notation.read(row[position], position) for heading, position in others.items()},
        )
        if "label" in known:
            line.known["label"] = notation.read(row[known["label"]], known["label"])
        yield line
