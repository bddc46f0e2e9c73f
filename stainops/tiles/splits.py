"""Assign patients to splits and folds that stay the same for the life of a dataset.

`group_slides` finds the slides that must share a split. `Splits` assigns each new group, balancing centres
and labels, and remembers every assignment. `SplitHistory` is the file that carries the splits from one index
to the next, with the patient IDs that were given only to `stainops tiles`. `hold_out_centres` and
`with_test_set` choose another test set among an index's rows, without changing what is stored.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ValidationError
from scipy.cluster.hierarchy import DisjointSet

from stainops.archive.cohort.naming_rules import Facts, canonical_spelling, patient_in_path
from stainops.digests import digest
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.ledger import Ledger
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, index_files
from stainops.tiles.options import Proportions, TileOptions

Split = Literal["train", "val", "test"]
SplitGroup = Sequence[SlideRow]
"""Slides that must share a split: a patient's slides, their copies and rescans, and so on transitively."""
Labels = Mapping[str, Iterable[str]]
"""The labels on which each slide is balanced, by slide key."""
_Names = tuple[str, ...]
T = TypeVar("T")

SPLITS: tuple[Split, ...] = ("train", "val", "test")  # The order is from most to least seen by a model.
_MIN_LABEL_PATIENTS = 3  # A rarer label cannot be balanced across splits.
_PATIENT_IS_SLIDE = "slide"
_RECOVERY_COLUMNS = ("slide_id", "key", "patient", "centre", "split", "usual_split", "home_centre", "fold")


def group_slides(rows: Sequence[SlideRow]) -> list[SplitGroup]:
    """Return the groups of slides that are linked by a patient, a copy or a rescan.

    The patient ID of a slide that was excluded in review links nothing, because that ID may be the mistake.
    """
    slides = {row.slide_id: row.replace(patient=None) if row.decision == "exclude" else row for row in rows}
    linked = DisjointSet()
    for slide_id, row in slides.items():
        linked.add(slide_id)
        # As a tuple, the patient cannot equal a slide ID.
        patient = row.patient and (canonical_spelling(row.patient),)
        for link in filter(None, [row.duplicate_of, row.same_glass_as, patient]):
            linked.add(link)
            linked.merge(slide_id, link)
    groups: dict[object, list[SlideRow]] = {}
    for slide_id in sorted(slides):
        groups.setdefault(linked[slide_id], []).append(slides[slide_id])
    return list(groups.values())


def hold_out_centres(tiles: pa.Table, centres: Sequence[str]) -> pa.Table:
    """Return index rows with `centres` as the test split, and the other centres as train and val.

    A patient with slides on both sides is used only on the side of their home centre.
    """
    held_out = pc.is_in(tiles["centre"], pa.array(centres))
    home_held_out = pc.is_in(tiles["home_centre"], pa.array(centres))
    is_used = pc.and_(pc.equal(held_out, home_held_out), pc.is_valid(tiles["home_centre"]))
    return with_test_set(tiles, pc.if_else(is_used, held_out, None))


def with_test_set(tiles: pa.Table, chosen: pa.ChunkedArray) -> pa.Table:
    """Return index rows with the test split replaced by the rows for which `chosen` is true.

    The other test rows become train. Rows for which `chosen` is null are in no split.
    """
    others = pc.if_else(pc.equal(tiles["split"], "test"), "train", tiles["split"])
    return tiles.set_column(tiles.column_names.index("split"), "split", pc.if_else(chosen, "test", others))


class Assignment(NamedTuple):
    """The split, home centre and folds of one patient or slide."""

    split: Split
    home: str
    """The centre whose leave-one-centre-out test set includes this patient."""
    folds: Mapping[str, int] = {}
    """The fold under each scheme that has been used, by `TileOptions.fold_scheme`."""


class _Strata(NamedTuple):
    """A patient's four strata: those of the same centres and labels, of either alone, and everyone."""

    both: tuple[_Names, _Names]
    centres: Hashable
    labels: Hashable
    everyone: Hashable = None


class Splits(BaseModel):
    """The assignment of every patient and slide that a dataset has had.

    Slides that were removed are remembered, so a slide that returns gets its earlier split.
    """

    proportions: Proportions = (0.7, 0.15, 0.15)
    seed: int = 0
    patients: dict[str, Assignment] = {}
    slides: dict[str, Assignment] = {}
    """The assignments by slide key, so that neither a new name nor a corrected patient ID moves a slide."""

    def assign(self, groups: Sequence[SplitGroup], labels: Labels, replaced: Mapping[str, str]) -> list[str]:
        """Give each new group a split, and return the names of the groups whose split had to change.

        `replaced` maps the key of a new slide to the key of the slide whose name it has taken.
        """
        moved, unassigned = [], []
        for group, earlier in zip(groups, self._earlier_assignments(groups, replaced), strict=True):
            # A model may have seen any of these slides, so train wins over val, and val over test.
            if split := _table_split(group) or (earlier[0].split if earlier else None):
                self._place(group, split, earlier)
                if any(past.split != split for past in earlier):
                    moved.append(_group_name(group))
            elif _usable_rows(group) and any(row.patient for row in group):
                unassigned.append(group)

        placed = [group for group in groups if _usable_rows(group) and group[0].key in self.slides]
        ordered, strata = self._order_and_stratify(placed + unassigned, labels)
        before = [stored.split if (stored := self.slides.get(group[0].key)) else None for group in ordered]
        assigned = _assign_in_proportion(strata, before, dict(zip(SPLITS, self.proportions, strict=True)))
        for group, earlier_split, split in zip(ordered, before, assigned, strict=True):
            if not earlier_split:
                self._place(group, split, [])
        # A former spelling of a patient ID follows the current spelling of that ID.
        current = {
            canonical_spelling(patient): self.patients[patient]
            for group in ordered
            for patient in _patient_ids(group)
        }
        self.patients = {
            name: current.get(canonical_spelling(name), stored) for name, stored in self.patients.items()
        }
        return moved

    def assign_folds(
        self, groups: Sequence[SplitGroup], labels: Labels, options: TileOptions
    ) -> dict[str, int]:
        """Give each new group a fold, and return every slide's fold by key.

        Patients whom the cohort table puts in the test split get no fold.
        """
        scheme, folds, whole_centres = options.fold_scheme, options.folds, options.whole_centres
        if not (scheme and folds):
            return {}
        groups = [
            g for g in groups if _usable_rows(g) and g[0].key in self.slides and _table_split(g) != "test"
        ]
        units: dict[str, list[tuple[SplitGroup, _Strata]]] = {}
        for group, strata in zip(*self._order_and_stratify(groups, labels), strict=True):
            unit = self.slides[group[0].key].home if whole_centres else group[0].key
            units.setdefault(unit, []).append((group, strata))
        if len(units) < folds:
            what = "centres" if whole_centres else "known patients"
            raise SetupError(f"{folds} folds need as many {what}, and there are {len(units)}")

        before = [
            _commonest_fold(self.slides[g[0].key].folds.get(scheme) for g, _ in unit)
            for unit in units.values()
        ]
        assigned = _assign_evenly([[strata for _, strata in unit] for unit in units.values()], before, folds)
        unit_folds = dict(zip(units, assigned, strict=True))
        slide_folds: dict[str, int] = {}
        for unit, fold in unit_folds.items():
            for group, _ in units[unit]:
                stored = self.slides[group[0].key]
                self._remember(group, stored._replace(folds={**stored.folds, scheme: fold}))
                # A slide whose centre is in another fold gets none, or its centre would be in two.
                slide_folds |= {
                    r.key: fold for r in group if not whole_centres or unit_folds.get(r.centre) == fold
                }
        return slide_folds

    def _earlier_assignments(
        self, groups: Sequence[SplitGroup], replaced: Mapping[str, str]
    ) -> list[list[Assignment]]:
        """Return the stored assignments of each group's slides and patients, in the order of `SPLITS`."""
        alike = defaultdict(list)
        for patient, assignment in self.patients.items():
            alike[canonical_spelling(patient)].append(assignment)

        def look_up(group: SplitGroup) -> list[Assignment]:
            known = [self.slides[row.key] for row in group if row.key in self.slides]
            known += [past for patient in _patient_ids(group) for past in alike[canonical_spelling(patient)]]
            # A reused name is the last resort, as the new slide's patient may have a split already.
            known = known or [self.slides[old] for r in group if (old := replaced.get(r.key)) in self.slides]
            return sorted(known, key=lambda past: SPLITS.index(past.split))

        return [look_up(group) for group in groups]

    def _order_and_stratify(
        self, groups: Sequence[SplitGroup], labels: Labels
    ) -> tuple[list[SplitGroup], list[_Strata]]:
        """Return the groups and their strata, sorted by stratum and shuffled by the seed within each."""
        strata = _stratify(
            ([row.centre for row in slides], [label for row in slides for label in labels.get(row.key, ())])
            for slides in map(_usable_rows, groups)
        )
        shuffle_keys = [digest(f"{self.seed}/{_group_name(group)}", "sha256") for group in groups]
        order = sorted(range(len(groups)), key=lambda number: (strata[number].both, shuffle_keys[number]))
        return [groups[number] for number in order], [strata[number] for number in order]

    def _place(self, group: SplitGroup, split: Split, earlier: Sequence[Assignment]) -> None:
        """Put a group in a split, keeping the home centre and folds of its earlier assignments."""
        centres = Counter(row.centre for row in _usable_rows(group) or group)
        home = next((past.home for past in earlier if past.home in centres), centres.most_common(1)[0][0])
        folds = {name: fold for past in reversed(earlier) for name, fold in past.folds.items()}
        self._remember(group, Assignment(split, home, folds))

    def _remember(self, group: SplitGroup, assignment: Assignment) -> None:
        self.patients |= dict.fromkeys(_patient_ids(group), assignment)
        self.slides |= {row.key: assignment for row in group}


class SplitHistory(BaseModel):
    """The state that one index passes to the next, stored as DEST/ledger/tiles/splits.json."""

    splits: Splits = Splits()
    patient_from: str | None = None
    """The last `--patient-from` that was given."""
    table_patients: dict[str, tuple[str, str | None]] = {}
    """The patient ID that a `--table` gave each slide, and the one in its record at that time, by key."""
    keys: dict[str, list[str]] = {}
    """The keys of the slides that have had each name, oldest first. A name not listed is its own key."""

    @classmethod
    def read(cls, root: Location) -> Self | None:
        """Return the history of the dataset at `root`, or None if it has no such file."""
        content = Ledger(root).splits.read_if_present()
        try:
            return None if content is None else cls.model_validate_json(content)
        except ValidationError:
            raise SetupError(
                f"{Ledger(root).splits} is damaged; restore it, "
                "or delete it to take the splits from the index"
            ) from None

    def write(self, root: Location) -> None:
        Ledger(root).splits.write(self.model_dump_json().encode())

    @classmethod
    def recover(cls, root: Location, rows: Sequence[SlideRow]) -> Self:
        """Rebuild a lost history from the dataset's indexes, if any. Where they differ, the newest wins."""
        history, recorded = cls(), {row.key: row.patient for row in rows}
        try:
            found = [
                (index.provenance, index.distinct(_RECOVERY_COLUMNS))
                for index in map(IndexReader, index_files(root))
            ]
            for provenance, slides in sorted(found, key=lambda pair: pair[0].made if pair[0] else ""):
                if provenance:
                    history.apply_options(provenance.options.replace(reshuffle=None))
                    history.splits.seed = provenance.seed
                elif upgrades.holds_out_a_centre(slides):
                    raise SetupError("the index cannot restore them, as it holds out a centre")
                scheme = provenance.options.fold_scheme if provenance else None
                for slide in slides:
                    history._restore_slide(slide, scheme, recorded)
        except SetupError as error:
            raise SetupError(
                f"the splits in {Ledger(root).splits} are lost, and {error}. Restore the file, or give "
                "--reshuffle SEED to draw new splits"
            ) from None
        return history

    def apply_options(self, options: TileOptions) -> None:
        """Apply `--reshuffle`, and remember `--splits` and `--patient-from` for later indexes."""
        if options.reshuffle is not None:
            self.splits = Splits(proportions=self.splits.proportions, seed=options.reshuffle)
        self.splits.proportions = options.splits or self.splits.proportions
        if options.patient_from is not None:
            self.patient_from = options.patient_from
            self._patient_from_name("")  # This raises for a bad pattern, even if no slide needs it yet.

    def track_names(self, rows: Sequence[SlideRow]) -> dict[str, str]:
        """Record which slide now has each name, and return the replacements that this reveals.

        The result maps the key of each new slide to the key of the removed slide whose name it has taken.
        """
        present, replaced = {row.key for row in rows}, {}
        for row in rows:
            keys = self.keys.get(row.slide_id, [])
            holders = [k for name in (*row.former_ids, row.slide_id) for k in self.keys.get(name, [name])]
            if row.key not in holders and (gone := [k for k in holders if k not in present]):
                replaced[row.key] = next((k for k in reversed(gone) if k in self.splits.slides), gone[-1])
                if patient_ids := self.table_patients.get(replaced[row.key]):
                    self.table_patients.setdefault(row.key, patient_ids)
            self.keys[row.slide_id] = [*(key for key in keys if key != row.key), row.key]
        return replaced

    def with_table_facts(self, row: SlideRow, facts: Facts) -> SlideRow:
        """Return a slide's row updated with the `facts` from a `--table`, and with its patient if known.

        A patient ID among the facts is remembered for later indexes.
        """
        if facts.get("patient"):
            self.table_patients[row.key] = facts["patient"], row.patient
        given, recorded = self.table_patients.get(row.key, (None, row.patient))
        # Whichever is newer wins: the table's patient, or one that a run has recorded since.
        patient = (given or row.patient) if recorded == row.patient else (row.patient or given)
        return row.replace(
            **{fact: facts.get(fact) or getattr(row, fact) for fact in ("centre", "label", "split")},
            patient=patient or self._patient_from_name(row.slide_id),
            columns=row.columns | {name: cell for name, cell in (facts.get("columns") or {}).items() if cell},
        )

    def forget(self, keys: Collection[str], patients: Collection[str]) -> None:
        """Remove all trace of these slides and patients. Patient IDs must be in `canonical_spelling` form."""
        splits = self.splits
        splits.slides = {key: stored for key, stored in splits.slides.items() if key not in keys}
        splits.patients = {
            name: stored
            for name, stored in splits.patients.items()
            if canonical_spelling(name) not in patients
        }
        self.table_patients = {
            key: patient_ids
            for key, patient_ids in self.table_patients.items()
            if key not in keys
            and not any(name and canonical_spelling(name) in patients for name in patient_ids)
        }
        holders = {name: [key for key in past if key not in keys] for name, past in self.keys.items()}
        self.keys = {name: remaining for name, remaining in holders.items() if remaining}

    def _patient_from_name(self, slide_id: str) -> str | None:
        """Return the patient ID that `--patient-from` derives from a slide's name, if any."""
        if not (rule := self.patient_from):
            return None
        return slide_id if rule == _PATIENT_IS_SLIDE else patient_in_path(rule, slide_id)

    def _restore_slide(
        self, slide: dict[str, Any], scheme: str | None, recorded: dict[str, str | None]
    ) -> None:
        """Restore one slide's key, patient, split and fold from its values in an index."""
        key, patient = upgrades.indexed_key(slide), slide["patient"]
        self.keys.setdefault(slide["slide_id"], []).append(key)
        if patient and not recorded.get(key):
            self.table_patients[key] = patient, None
        if split := slide["usual_split"] or slide["split"]:
            folds = dict(self.splits.slides[key].folds) if key in self.splits.slides else {}
            folds |= {scheme: slide["fold"]} if scheme and slide["fold"] is not None else {}
            self.splits.slides[key] = assignment = Assignment(split, slide["home_centre"], folds)
            self.splits.patients |= {patient: assignment} if patient else {}


def _stratify(patients: Iterable[tuple[Iterable[str], Iterable[str]]]) -> list[_Strata]:
    """Return each patient's strata, given their (centres, labels). Very rare labels count as no label."""
    pairs = [(tuple(sorted(set(centres))), tuple(sorted(set(labels)))) for centres, labels in patients]
    sizes = Counter(labels for _, labels in pairs)
    pooled = ((centres, labels if sizes[labels] >= _MIN_LABEL_PATIENTS else ()) for centres, labels in pairs)
    return [_Strata((centres, labels), (centres, None), (None, labels)) for centres, labels in pooled]


def _assign_in_proportion(
    patients: Sequence[_Strata], placed: Sequence[T | None], shares: Mapping[T, float]
) -> list[T]:
    """Return each patient's part, such as a split, filling in those for whom `placed` has None.

    In turn, each patient goes to the part that is furthest below its share of the patient's strata. Two rules
    come before that. A part that should have a patient with these labels and has none is preferred, because
    no model could be scored on them there, unless it is too small to hold every label. A part that is already
    full is chosen last.
    """
    sizes = Counter(stratum for strata in patients for stratum in strata)
    labels = len({strata.labels for strata in patients})
    tally = Counter((s, part) for strata, part in zip(patients, placed, strict=True) for s in strata)

    def choose_part(strata: _Strata) -> T:
        total = sum(1 + sum(tally[stratum, part] for part in shares) for stratum in strata)

        def priority(part: T) -> tuple[bool, bool, float]:
            share, room = shares[part], math.ceil(shares[part] * len(patients))
            is_owed = (
                share * sizes[strata.labels] >= 0.5 and labels <= room and not tally[strata.labels, part]
            )
            count = sum(tally[stratum, part] for stratum in strata)
            return is_owed, tally[strata.everyone, part] < room, share * total - count

        chosen = max((part for part in shares if shares[part]), key=priority)
        tally.update((stratum, chosen) for stratum in strata)
        return chosen

    return [choose_part(s) if part is None else part for s, part in zip(patients, placed, strict=True)]


def _assign_evenly(units: Sequence[Sequence[_Strata]], placed: Sequence[int | None], folds: int) -> list[int]:
    """Return each unit's fold, filling in those for which `placed` has None.

    A unit is the patients who must share a fold. The largest is assigned first, and each goes to the fold
    that has the fewest patients of the same strata.
    """
    counts = [Counter(stratum for strata in unit for stratum in strata) for unit in units]
    tallies: list[Counter[Hashable]] = [Counter() for _ in range(folds)]
    assigned = {}
    for unit in sorted(range(len(units)), key=lambda unit: (placed[unit] is None, -len(units[unit]))):
        if (fold := placed[unit]) is None:
            overlaps = [sum(n * tally[stratum] for stratum, n in counts[unit].items()) for tally in tallies]
            fold = overlaps.index(min(overlaps))
        tallies[fold].update(counts[unit])
        assigned[unit] = fold
    return [assigned[unit] for unit in range(len(units))]


def _usable_rows(group: SplitGroup) -> SplitGroup:
    return [row for row in group if row.usable]


def _patient_ids(group: SplitGroup) -> list[str]:
    """Return a group's patient IDs, except those that were derived from file names.

    Such an ID identifies nobody: a slide of another patient may later take the same name.
    """
    return [row.patient for row in group if row.patient and row.patient != row.slide_id]


def _group_name(group: SplitGroup) -> str:
    """Return a group's first patient ID in sorted order or, if it has none, its first slide ID."""
    return min((row.patient for row in group if row.patient), default=group[0].slide_id)


def _table_split(group: SplitGroup) -> Split | None:
    """Return the split that the cohort table gives a group, if any. Raise if it gives several."""
    row_by_split = {split: row for row in _usable_rows(group) for split in SPLITS if row.split == split}
    if len(row_by_split) > 1:
        (split, first), (other, second), *_ = row_by_split.items()
        raise SetupError(
            f"the cohort table puts {first.slide_id} in {split} and {second.slide_id} in {other}, but they "
            "share a patient or a physical slide; give them one split, or exclude one in `stainops review`"
        )
    return next(iter(row_by_split), None)


def _commonest_fold(folds: Iterator[int | None]) -> int | None:
    counts = Counter(fold for fold in folds if fold is not None)
    return counts.most_common(1)[0][0] if counts else None
