"""Finding a table's key by what it holds: the column whose values name the slides or their patients."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stainops.archive.cohort.cells import canonical_spelling
from stainops.archive.cohort.spreadsheet import Candidate
from stainops.archive.names import match_names
from stainops.errors import SetupError

# Ages, grades, years and row numbers look like this, so they can equal a short ID by chance.
_COMMONPLACE = re.compile(r"\d{1,4}(\.0)?|.?")


class _Option(NamedTuple):
    """A column that may be the key."""

    role: str
    position: int
    rows: list[frozenset[str]]
    """The IDs of the slides that each row's value leads to."""
    is_named: bool
    """Whether the column's heading, or --column, gives it this role."""

    @property
    def matched(self) -> int:
        return len(frozenset().union(*self.rows))


class KeyFinder:
    """The slides and patients that the rows of a table may name.

    Args:
        ids: The slide that each name means. A name is a slide's present or former ID.
        patients: The patient of each slide by its ID, or None where that is unknown.
    """

    def __init__(self, ids: Mapping[str, str], patients: Mapping[str, str | None]) -> None:
        self.ids, self.patients = ids, patients

    def find_key(self, table: Candidate) -> Candidate:
        """Return the table with the key column that leads to the most slides, or unchanged if none does.

        A column that is headed as the slide is the key if any of its values matches. Without one, the key
        may be the patient. Raises `SetupError` if two columns are about as good, and disagree.
        """
        roles, slide = table.roles, table.roles.get("slide")
        if slide is not None:
            values = table.columns[slide]
            if not self.ids.keys().isdisjoint(values) or match_names(values, self.ids):
                return table.with_key("slide", slide, matched=1)
            if "slide" in table.chosen:
                return table
        taken = {*roles.values(), *table.chosen.get("other", ()), *table.named.get("patient", ())}
        free = [position for position in range(len(table.texts)) if position not in taken]
        options = self._slide_options(table, free)
        if slide is None:
            options += self._patient_options(table, [] if "patient" in table.chosen else free)
        if not (options := [option for option in options if option.matched]):
            return table
        # Of equals, the slide is the better key, because its rows may differ within a patient.
        best = max(options, key=lambda option: (option.matched, option.role == "slide", option.is_named))
        if not best.is_named:
            _require_no_rival(table, best, options)
            _require_header(table, best)
        return table.with_key(best.role, best.position, best.matched)

    def slides_named_after(self, patients: Iterable[str]) -> dict[str, str]:
        """Map each of these patients to a slide that has their ID as its name, and has no other patient."""
        unknown = [slide_id for slide_id, patient in self.patients.items() if patient in (None, slide_id)]
        known = (
            {canonical_spelling(patient) for patient in self.patients.values() if patient} if unknown else ()
        )
        names = {name for name in patients if _is_distinctive(name) and canonical_spelling(name) not in known}
        matches = match_names(names, unknown)
        return {name: match.slide_ids[0] for name, match in matches.items() if len(match.slide_ids) == 1}

    def _slide_options(self, table: Candidate, positions: Sequence[int]) -> list[_Option]:
        named = table.named.get("slide", ())
        values = {value for position in positions for value in table.columns[position] if value}
        found = {
            value: frozenset(self.ids[name] for name in match.slide_ids)
            for value, match in match_names(values, self.ids).items()
        }
        found = {value: slide_ids for value, slide_ids in found.items() if len(slide_ids) == 1}
        return [_option("slide", table, position, found, position in named) for position in positions]

    def _patient_options(self, table: Candidate, free: Sequence[int]) -> list[_Option]:
        slides_of = defaultdict(set)
        for slide_id, patient in self.patients.items():
            if patient:
                slides_of[canonical_spelling(patient)].add(slide_id)
        named, options = (table.named | table.chosen).get("patient", []), []
        for position in (*named, *(free if slides_of else ())):
            values = set(table.columns[position])
            found = {value: frozenset(slides_of.get(canonical_spelling(value), ())) for value in values}
            if position in named:
                found |= {value: frozenset([i]) for value, i in self.slides_named_after(values).items()}
            options.append(_option("patient", table, position, found, position in named))
        return options


def _option(
    role: str, table: Candidate, position: int, found: Mapping[str, frozenset[str]], is_named: bool
) -> _Option:
    """Return a column as an option. `found` has the slides that each value leads to."""
    rows = [
        found.get(value, frozenset()) if is_named or _is_distinctive(value) else frozenset()
        for value in table.columns[position]
    ]
    return _Option(role, position, rows, is_named)


def _is_distinctive(value: str) -> bool:
    return not _COMMONPLACE.fullmatch(value)


def _require_no_rival(table: Candidate, best: _Option, options: Iterable[_Option]) -> None:
    """Raise if another column matches half as many slides as the best, and gives a row to another slide."""
    for other in options:
        pairs = zip(best.rows, other.rows, strict=True)
        if 2 * other.matched >= best.matched and any(a and b and a.isdisjoint(b) for a, b in pairs):
            first, second = (table.texts[option.position] for option in (best, other))
            raise SetupError(
                f"{first!r} and {second!r} both name slides or patients, and not the same ones; "
                f"say which is the key with --column {best.role}=HEADING"
            )


def _require_header(table: Candidate, key: _Option) -> None:
    """Raise if the key's heading has the form of its values, and so is one of them."""
    heading = table.texts[key.position]
    if heading and _form(heading) in {
        _form(value) for value in table.columns[key.position] if value != heading
    }:
        raise SetupError(f"it has no header, since {heading!r} names a {key.role}; add one above that line")


def _form(name: str) -> str:
    """Return a file name's suffix, or for any other name its text with each number replaced by 0."""
    return suffix[0] if (suffix := re.search(r"\.[a-z]{3,4}$", name)) else re.sub(r"\d+", "0", name)
