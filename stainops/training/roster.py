"""Each slide's centre, patient, label and split, and what a dataset remembers of them between indexes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from stainops.archive.cohort import read_table
from stainops.archive.labelling import Facts, from_table, patient_from
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store.tables import SlideRow
from stainops.training.options import TileOptions
from stainops.training.splits import Case, Splits
from stainops.training.stamps import stamp

OWN_PATIENT = "slide"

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


class Roster(BaseModel):
    """What one index hands on to the next."""

    splits: Splits = Splits()
    patient_from: str | None = None
    table_patients: dict[str, tuple[str, str | None]] = {}
    """By slide: the patient that a table gave, and the one in its record then."""

    @classmethod
    def read(cls, file: Location) -> Self:
        content = file.read_if_present()
        try:
            return cls() if content is None else cls.model_validate_json(content)
        except ValidationError:
            raise SetupError(f"{file} is damaged; restore it, or delete it to draw new splits") from None

    def enrol(
        self,
        rows: Sequence[SlideRow],
        drawn: Mapping[str, frozenset[str]],
        options: TileOptions,
        notices: list[str],
    ) -> list[Member]:
        """Describe and split the slides that have pixels. `drawn` has the classes of each one's polygons."""
        self._adopt(options, notices)
        said: dict[str, Facts] = {}
        if options.table:
            said, remarks = from_table(read_table(Location.parse(options.table)), [r.slide_id for r in rows])
            notices += remarks
        members = [self._member(row, said.get(row.slide_id, {})) for row in rows if row.has_output]
        if options.hold_out is not None:
            _require_centre(options.hold_out, members)

        cases = {
            m.slide_id: Case(m.slide_id, m.patient, m.centre, _labels(m) | drawn.get(m.slide_id, frozenset()))
            for m in members
            if m.patient
        }
        if merged := self.splits.assign(cases.values()):
            notices.append(
                f"{len(merged)} patients ({some(merged)}) had slides in several splits under other IDs; "
                "each is now wholly in the first of train, val and test that they were in"
            )
        if unknown := [member.slide_id for member in members if not member.patient]:
            notices.append(
                f"{len(unknown)} slides ({some(unknown)}) are in no split, because their patient is unknown; "
                "give --table, --patient-from REGEX or, if each is a patient of its own, --patient-from slide"
            )
        places = {slide_id: self.splits.slides[slide_id] for slide_id in cases}
        return [
            m._replace(split=place.split, home_centre=place.home) if (place := places.get(m.slide_id)) else m
            for m in members
        ]

    def _adopt(self, options: TileOptions, notices: list[str]) -> None:
        if options.reshuffle is not None:
            self.splits = Splits(proportions=self.splits.proportions, seed=options.reshuffle)
        if options.splits and options.splits != self.splits.proportions:
            self.splits.proportions = options.splits
            if self.splits.patients:
                notices.append("the new proportions place new patients only; --reshuffle SEED places all")
        if options.patient_from is not None:
            self.patient_from = options.patient_from
            self._by_rule("")  # a bad pattern is refused even if no slide needs it yet

    def _member(self, row: SlideRow, said: Facts) -> Member:
        if said.get("patient"):
            self.table_patients[row.slide_id] = said["patient"], row.patient
        given, recorded = self.table_patients.get(row.slide_id, (None, row.patient))
        # Whichever is newer wins: the table's patient, or one that a run has recorded since.
        patient = (given or row.patient) if recorded == row.patient else (row.patient or given)
        centre, label = said.get("centre") or row.centre, said.get("label") or row.label
        return Member(row.slide_id, patient or self._by_rule(row.slide_id), centre, label, stamp(row))

    def _by_rule(self, slide_id: str) -> str | None:
        if not self.patient_from:
            return None
        return slide_id if self.patient_from == OWN_PATIENT else patient_from(self.patient_from, slide_id)


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (", ..." if len(names) > _NAMES_SHOWN else "")


def _require_centre(centre: str, members: Sequence[Member]) -> None:
    centres = sorted({member.centre for member in members})
    if centre not in centres or len(centres) < 2:
        raise SetupError(f"cannot hold out {centre!r}: the centres are {', '.join(centres)}")
    if not any(member.patient for member in members if member.centre == centre):
        raise SetupError(f"cannot hold out {centre!r}: none of its patients is known; see --patient-from")


def _labels(member: Member) -> frozenset[str]:
    return frozenset(filter(None, [member.slide_label]))
