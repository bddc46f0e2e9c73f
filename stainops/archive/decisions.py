"""The table of slide, decision and note that the report saves, or that a person types."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from stainops.archive import cells
from stainops.archive.cohort import HEADINGS
from stainops.archive.description import Decision, Description
from stainops.archive.identity import Identity
from stainops.archive.matching import match_names
from stainops.archive.spreadsheet import Line, on_line, open_spreadsheet
from stainops.errors import SetupError, some
from stainops.storage import Location

_HEADINGS = {
    "slide": HEADINGS["slide"],
    "decision": ("decision", "decisions", "verdict"),
    "note": ("note", "notes", "comment", "comments", "remark", "remarks"),
}
_DECISIONS: dict[str, Decision | None] = {"keep": "keep", "exclude": "exclude", "undecided": None}
# The report puts this apostrophe before whatever a spreadsheet would take for a formula, or would trim.
_GUARD = re.compile(r"^'(?=[=+\-@'\s\ufeff])")
_MAX_FAULTS = 5  # in a message


@dataclass(frozen=True)
class Ruling:
    """One line of the table."""

    line: int = field(compare=False)
    slide: str = field(compare=False)
    says: dict[str, str | None]
    """The `decision`, the `note` or both. None withdraws one."""

    def applied_to(self, description: Description, today: str) -> Description:
        if self.says.get("decision", description.decision) == description.decision:
            return description.replace(**self.says)
        return description.replace(**{"note": None} | self.says, decided=today)


def read_rulings(location: Location, slides: Sequence[Identity]) -> dict[str, Ruling]:
    """By slide ID. Raises `SetupError` unless every line names one slide, and no two lines disagree."""
    with open_spreadsheet(location, "table of decisions", _HEADINGS, keys=("slide",)) as sheet:
        if "decision" not in sheet.known:
            raise SetupError("it has no column named decision")
        rulings = [ruling for ruling in map(_ruling, sheet.lines) if ruling.says]
        return _by_slide(rulings, _fitting({ruling.slide for ruling in rulings}, slides))


def _ruling(line: Line) -> Ruling:
    says: dict[str, str | None] = {}
    with on_line(line.number):
        if word := cells.name(line.known["decision"], "decision"):
            if word.casefold() not in _DECISIONS:
                raise SetupError(f"the decision {word!r} is not keep, exclude or undecided")
            says["decision"] = _DECISIONS[word.casefold()]
    note = _verbatim(line.known.get("note")).rstrip("\0").strip()
    if note or (says and "note" in line.known):
        says["note"] = note or None
    return Ruling(line.number, _verbatim(line.known["slide"]), says)


def _verbatim(cell: object) -> str:
    return _GUARD.sub("", cell) if isinstance(cell, str) else cells.text(cell)


def _fitting(names: Iterable[str], slides: Sequence[Identity]) -> dict[str, list[str]]:
    """A name is taken as an ID to the letter, then as a former ID, and then as a cohort table takes it."""
    exact: dict[str, list[str]] = {}
    for slide in slides:
        for former in slide.former_ids:
            exact.setdefault(former, []).append(slide.slide_id)
    exact |= {slide.slide_id: [slide.slide_id] for slide in slides}
    tidied = {name: cells.text(name) for name in names}
    loose = match_names(set(tidied.values()), [slide.slide_id for slide in slides])
    return {
        name: exact.get(name) or (loose[tidy].slide_ids if tidy in loose else [])
        for name, tidy in tidied.items()
    }


def _by_slide(rulings: Sequence[Ruling], fitting: Mapping[str, list[str]]) -> dict[str, Ruling]:
    found: dict[str, Ruling] = {}
    faults = []
    for ruling in rulings:
        match fitting[ruling.slide]:
            case []:
                faults.append(f"line {ruling.line}: no slide is named {ruling.slide!r}")
            case [slide_id]:
                if (first := found.setdefault(slide_id, ruling)) != ruling:
                    faults.append(f"lines {first.line} and {ruling.line} disagree about {slide_id}")
            case several:
                faults.append(f"line {ruling.line}: {ruling.slide!r} fits {some(several)}")
    if faults:
        more = f"; and {len(faults) - _MAX_FAULTS} more" if len(faults) > _MAX_FAULTS else ""
        raise SetupError(
            f"{'; '.join(faults[:_MAX_FAULTS])}{more}. Nothing was changed; "
            "give each slide one line, with its name as the report shows it"
        )
    return found
