"""What one tile index hands on to the next: the splits, and the patients that only `tiles` was told of."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from stainops.archive.labelling import Facts, gist, patient_from
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store.tables import SlideRow
from stainops.training.options import TileOptions
from stainops.training.splits import Assignment, Splits
from stainops.training.table import LEDGER, IndexReader, index_files

OWN_PATIENT = "slide"

_RECOVERED = ("slide_id", "key", "patient", "centre", "split", "usual_split", "home_centre", "fold")


class Roster(BaseModel):
    """DEST/ledger/tiles/splits.json."""

    splits: Splits = Splits()
    patient_from: str | None = None
    table_patients: dict[str, tuple[str, str | None]] = {}
    """By key: the patient that a table gave, and the one in the slide's record then."""
    keys: dict[str, list[str]] = {}
    """Of the slides that have had each name, oldest first. In format 1, a name is its slide's key."""

    @staticmethod
    def file(root: Location) -> Location:
        return root / f"{LEDGER}/splits.json"

    @classmethod
    def read(cls, root: Location) -> Self | None:
        content = cls.file(root).read_if_present()
        try:
            return None if content is None else cls.model_validate_json(content)
        except ValidationError:
            raise SetupError(
                f"{cls.file(root)} is damaged; restore it, or delete it to take the splits from the index"
            ) from None

    def write(self, root: Location) -> None:
        self.file(root).write(self.model_dump_json().encode())

    @classmethod
    def recovered(cls, root: Location, rows: Sequence[SlideRow]) -> Self:
        """From the dataset's indexes, if it has any. Where they differ, the newest is right."""
        roster, recorded = cls(), {row.key: row.patient for row in rows}
        try:
            found = [
                (index.provenance, index.distinct(_RECOVERED))
                for index in map(IndexReader, index_files(root))
            ]
            for provenance, slides in sorted(found, key=lambda pair: pair[0].made if pair[0] else ""):
                if provenance:
                    roster.adopt(provenance.options.replace(reshuffle=None))
                    roster.splits.seed = provenance.seed
                elif _has_a_held_out_centre(slides):
                    raise SetupError("its index holds out a centre, which hides them")
                for slide in slides:
                    roster._recall(slide, provenance.options.fold_scheme if provenance else None, recorded)
        except SetupError as error:
            raise SetupError(
                f"the splits in {cls.file(root)} are lost, and {error}. Restore the file, or give "
                "--reshuffle SEED to draw new splits"
            ) from None
        return roster

    def adopt(self, options: TileOptions) -> None:
        """Take over those options that last."""
        if options.reshuffle is not None:
            self.splits = Splits(proportions=self.splits.proportions, seed=options.reshuffle)
        self.splits.proportions = options.splits or self.splits.proportions
        if options.patient_from is not None:
            self.patient_from = options.patient_from
            self._by_rule("")  # a bad pattern is refused even if no slide needs it yet

    def follow(self, rows: Sequence[SlideRow]) -> dict[str, str]:
        """Note who has each name. Returns, by key, the key of the slide that each newcomer replaced."""
        present, replaced = {row.key for row in rows}, {}
        for row in rows:
            keys = self.keys.get(row.slide_id, [])
            holders = [k for name in (*row.former_ids, row.slide_id) for k in self.keys.get(name, [name])]
            if row.key not in holders and (gone := [k for k in holders if k not in present]):
                replaced[row.key] = next((k for k in reversed(gone) if k in self.splits.slides), gone[-1])
                if told := self.table_patients.get(replaced[row.key]):
                    self.table_patients.setdefault(row.key, told)
            self.keys[row.slide_id] = [*(key for key in keys if key != row.key), row.key]
        return replaced

    def described(self, row: SlideRow, said: Facts) -> SlideRow:
        """The row with what a table has `said` of it, and with its patient if that can be known."""
        if said.get("patient"):
            self.table_patients[row.key] = said["patient"], row.patient
        given, recorded = self.table_patients.get(row.key, (None, row.patient))
        # Whichever is newer wins: the table's patient, or one that a run has recorded since.
        patient = (given or row.patient) if recorded == row.patient else (row.patient or given)
        return row.replace(
            **{fact: said.get(fact) or getattr(row, fact) for fact in ("centre", "label", "split")},
            patient=patient or self._by_rule(row.slide_id),
            columns=row.columns | {name: cell for name, cell in (said.get("columns") or {}).items() if cell},
        )

    def forget(self, keys: Collection[str], patients: Collection[str]) -> None:
        """`patients` are given by their `gist`."""
        splits = self.splits
        splits.slides = {key: own for key, own in splits.slides.items() if key not in keys}
        splits.patients = {name: own for name, own in splits.patients.items() if gist(name) not in patients}
        self.table_patients = {
            key: told
            for key, told in self.table_patients.items()
            if key not in keys and not any(name and gist(name) in patients for name in told)
        }
        holders = {name: [key for key in own if key not in keys] for name, own in self.keys.items()}
        self.keys = {name: own for name, own in holders.items() if own}

    def _by_rule(self, slide_id: str) -> str | None:
        if not self.patient_from:
            return None
        return slide_id if self.patient_from == OWN_PATIENT else patient_from(self.patient_from, slide_id)

    def _recall(self, slide: dict[str, Any], scheme: str | None, recorded: dict[str, str | None]) -> None:
        key, patient = slide["key"] or slide["slide_id"], slide["patient"]
        self.keys.setdefault(slide["slide_id"], []).append(key)
        if patient and not recorded.get(key):
            self.table_patients[key] = patient, None
        if split := slide["usual_split"] or slide["split"]:
            folds = dict(self.splits.slides[key].folds) if key in self.splits.slides else {}
            folds |= {scheme: slide["fold"]} if scheme and slide["fold"] is not None else {}
            self.splits.slides[key] = assignment = Assignment(split, slide["home_centre"], folds)
            self.splits.patients |= {patient: assignment} if patient else {}


def _has_a_held_out_centre(slides: Sequence[dict[str, Any]]) -> bool:
    """Format 1 did not say so, but then the test split is one centre, and all of it."""
    centres = defaultdict(set)
    for slide in filter(lambda slide: slide["split"], slides):
        centres[slide["split"] == "test"].add(slide["centre"])
    return len(centres[True]) == 1 and centres[True].isdisjoint(centres[False])
