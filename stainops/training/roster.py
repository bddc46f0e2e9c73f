"""Each slide's centre, patient, label and split, and what a dataset remembers of them between indexes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from stainops.archive.cohort import read_table
from stainops.archive.labelling import describe, patient_from
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store.lease import Lease
from stainops.store.tables import SlideRow
from stainops.training.options import TileOptions
from stainops.training.splits import Case, Splits
from stainops.training.stamps import stamp

OWN_PATIENT = "slide"

_NO_RULE = r"(?P<centre>(?!))"
_NAMES_SHOWN = 3


class Member(NamedTuple):
    """The columns of the index that are the same for all of a slide's tiles."""

    slide_id: str
    patient: str | None
    centre: str
    slide_label: str | None
    stamp: str
    split: str | None = None
    home_centre: str | None = None


class _Ledger(BaseModel):
    splits: Splits = Splits()
    patient_from: str | None = None
    table_patients: dict[str, str] = {}


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (", ..." if len(names) > _NAMES_SHOWN else "")


def enrol(
    root: Location,
    rows: Sequence[SlideRow],
    drawn: Mapping[str, frozenset[str]],
    options: TileOptions,
    notices: list[str],
) -> list[Member]:
    """Describe and split the slides that have pixels. `drawn` has the classes of each one's polygons."""
    members, table_patients = _described(rows, options.table, notices)
    centres = sorted({member.centre for member in members})
    if options.hold_out is not None and (options.hold_out not in centres or len(centres) < 2):
        raise SetupError(f"cannot hold out {options.hold_out!r}: the centres are {', '.join(centres)}")

    file = root / "ledger/splits.json"
    with Lease(root) as lease:
        ledger = _updated(_read(file), options, notices)
        ledger.table_patients |= table_patients
        members = [member._replace(patient=_patient(member, ledger)) for member in members]
        cases = {
            m.slide_id: Case(m.slide_id, m.patient, m.centre, _labels(m) | drawn.get(m.slide_id, frozenset()))
            for m in members
            if m.patient
        }
        if options.hold_out and not cases:
            raise SetupError("no patient is known, so no centre can be held out; see --patient-from")
        merged = ledger.splits.assign(cases.values())
        lease.check()
        file.write(ledger.model_dump_json().encode())

    if merged:
        notices.append(
            f"{len(merged)} patients ({some(merged)}) had slides in several splits under other IDs; "
            "each is now wholly in the first of train, val and test that they were in"
        )
    if unknown := [member.slide_id for member in members if not member.patient]:
        notices.append(
            f"{len(unknown)} slides ({some(unknown)}) are in no split, because their patient is unknown; "
            "give --table, --patient-from REGEX or, if each is a patient of its own, --patient-from slide"
        )
    places = {slide_id: ledger.splits.slides[slide_id] for slide_id in cases}
    return [
        m._replace(split=place.split, home_centre=place.home) if (place := places.get(m.slide_id)) else m
        for m in members
    ]


def _described(
    rows: Sequence[SlideRow], table_url: str | None, notices: list[str]
) -> tuple[list[Member], dict[str, str]]:
    """The slides as their records and then the table describe them, and the patients that the table gave."""
    members = {
        row.slide_id: Member(row.slide_id, row.patient, row.centre, row.label, stamp(row))
        for row in rows
        if row.has_output
    }
    if table_url is None:
        return list(members.values()), {}
    ids = [row.slide_id for row in rows]
    by_name, _ = describe(ids, _NO_RULE, None)
    by_table, table_notices = describe(ids, _NO_RULE, read_table(Location.parse(table_url)))
    notices += table_notices
    patients = {}
    for slide_id, member in members.items():
        given, guessed = by_table[slide_id], by_name[slide_id]
        if given.patient and given.patient != guessed.patient:
            patients[slide_id] = given.patient
        members[slide_id] = member._replace(
            patient=patients.get(slide_id, member.patient),
            centre=member.centre if given.centre == guessed.centre else given.centre,
            slide_label=given.label or member.slide_label,
        )
    return list(members.values()), patients


def _read(file: Location) -> _Ledger:
    content = file.read_if_present()
    try:
        return _Ledger() if content is None else _Ledger.model_validate_json(content)
    except ValidationError:
        raise SetupError(f"{file} is damaged; restore it, or delete it to draw new splits") from None


def _updated(ledger: _Ledger, options: TileOptions, notices: list[str]) -> _Ledger:
    if options.reshuffle is not None:
        ledger.splits = Splits(proportions=ledger.splits.proportions, seed=options.reshuffle)
    if options.splits and options.splits != ledger.splits.proportions:
        ledger.splits.proportions = options.splits
        if ledger.splits.patients:
            notices.append("the new proportions place new patients only; --reshuffle SEED places all afresh")
    if options.patient_from is not None:
        ledger.patient_from = options.patient_from
        _by_rule(ledger.patient_from, "")  # a bad pattern is refused even if no slide needs it yet
    return ledger


def _patient(member: Member, ledger: _Ledger) -> str | None:
    known = member.patient or ledger.table_patients.get(member.slide_id)
    return known or _by_rule(ledger.patient_from, member.slide_id)


def _by_rule(rule: str | None, slide_id: str) -> str | None:
    if not rule:
        return None
    return slide_id if rule == OWN_PATIENT else patient_from(rule, slide_id)


def _labels(member: Member) -> frozenset[str]:
    return frozenset(filter(None, [member.slide_label]))
