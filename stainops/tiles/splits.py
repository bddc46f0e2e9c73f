"""Which slides must share a split.

Deal patients into splits and folds, so that each has its share of every centre and label.

Splits and folds by patient, which keep their members for the life of a dataset.

What one tile index hands on to the next: the splits, and the patients that only `tiles` was told of.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ValidationError
from scipy.cluster.hierarchy import DisjointSet

from stainops.archive.cohort.naming_rules import Facts, canonical, patient_from
from stainops.digests import digest
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.ledger import Ledger
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, index_files
from stainops.tiles.options import Proportions, TileOptions

SplitGroup = Sequence[SlideRow]
"""The slides of one patient, with all their copies and rescans, and the patients of those in turn."""


def grouped(rows: Sequence[SlideRow]) -> list[SplitGroup]:
    """A slide that a person excluded does not tie its patient in: it may be the one that was mislabelled."""
    slides = {row.slide_id: row.replace(patient=None) if row.decision == "exclude" else row for row in rows}
    ties = DisjointSet()
    for slide_id, row in slides.items():
        ties.add(slide_id)
        for tie in filter(
            None, [row.duplicate_of, row.same_glass_as, row.patient and (canonical(row.patient),)]
        ):
            ties.add(tie)
            ties.merge(slide_id, tie)
    groups: dict[object, list[SlideRow]] = {}
    for slide_id in sorted(slides):
        groups.setdefault(ties[slide_id], []).append(slides[slide_id])
    return list(groups.values())


def usable(group: SplitGroup) -> SplitGroup:
    return [row for row in group if row.usable]


def patients_of(group: SplitGroup) -> list[str]:
    """But for those named after their slide: another slide may take that name, and is someone else."""
    return [row.patient for row in group if row.patient and row.patient != row.slide_id]


def name_of(group: SplitGroup) -> str:
    """Its first patient or, failing that, its first slide."""
    return min((row.patient for row in group if row.patient), default=group[0].slide_id)


T = TypeVar("T")
_Sorted = tuple[str, ...]

_FEWEST = 3  # patients, for a label to be balanced by itself


class Strata(NamedTuple):
    """A patient is balanced against those of the same centres and labels, of either, and against all."""

    both: tuple[_Sorted, _Sorted]
    centres: Hashable
    labels: Hashable
    everyone: Hashable = None


def stratified(patients: Iterable[tuple[Iterable[str], Iterable[str]]]) -> list[Strata]:
    """From each patient's centres and labels. Labels too rare to be shared out count as none."""
    pairs = [(tuple(sorted(set(centres))), tuple(sorted(set(labels)))) for centres, labels in patients]
    sizes = Counter(labels for _, labels in pairs)
    pooled = ((centres, labels if sizes[labels] >= _FEWEST else ()) for centres, labels in pairs)
    return [Strata((centres, labels), (centres, None), (None, labels)) for centres, labels in pooled]


def deal_in_proportion(
    patients: Sequence[Strata], placed: Sequence[T | None], shares: Mapping[T, float]
) -> list[T]:
    """Give each patient without a part, in turn, the one that is furthest below its share of their strata.

    One that is owed a patient of these labels and has none comes first, as it could score no model on them,
    unless there are more labels than it has room for. One that is full comes last.
    """
    sizes = Counter(stratum for strata in patients for stratum in strata)
    labels = len({strata.labels for strata in patients})
    tally = Counter((s, part) for strata, part in zip(patients, placed, strict=True) for s in strata)

    def neediest(strata: Strata) -> T:
        total = sum(1 + sum(tally[stratum, part] for part in shares) for stratum in strata)

        def need(part: T) -> tuple[bool, bool, float]:
            share, room = shares[part], math.ceil(shares[part] * len(patients))
            is_owed = (
                share * sizes[strata.labels] >= 0.5 and labels <= room and not tally[strata.labels, part]
            )
            held = sum(tally[stratum, part] for stratum in strata)
            return is_owed, tally[strata.everyone, part] < room, share * total - held

        chosen = max((part for part in shares if shares[part]), key=need)
        tally.update((stratum, chosen) for stratum in strata)
        return chosen

    return [neediest(s) if part is None else part for s, part in zip(patients, placed, strict=True)]


def deal_evenly(units: Sequence[Sequence[Strata]], placed: Sequence[int | None], folds: int) -> list[int]:
    """Give each unit of patients without a fold, largest first, the one that has the fewest like them."""
    counts = [Counter(stratum for strata in unit for stratum in strata) for unit in units]
    tallies: list[Counter[Hashable]] = [Counter() for _ in range(folds)]
    dealt = {}
    for unit in sorted(range(len(units)), key=lambda unit: (placed[unit] is None, -len(units[unit]))):
        if (fold := placed[unit]) is None:
            likeness = [sum(n * tally[stratum] for stratum, n in counts[unit].items()) for tally in tallies]
            fold = likeness.index(min(likeness))
        tallies[fold].update(counts[unit])
        dealt[unit] = fold
    return [dealt[unit] for unit in range(len(units))]


Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")  # from the most seen by a model to the least
Labels = Mapping[str, Iterable[str]]  # what each slide is balanced on, by key


class Assignment(NamedTuple):
    split: Split
    home: str
    """The one centre whose leave-one-out fold tests this patient."""
    folds: Mapping[str, int] = {}
    """By `TileOptions.fold_scheme`."""


class Splits(BaseModel):
    """Who is where. Those who leave are remembered, so a slide that returns finds its place."""

    proportions: Proportions = (0.7, 0.15, 0.15)
    seed: int = 0
    patients: dict[str, Assignment] = {}
    slides: dict[str, Assignment] = {}
    """By key, so that neither a new name nor a corrected patient ID moves a slide."""

    def assign(self, groups: Sequence[SplitGroup], labels: Labels, replaced: Mapping[str, str]) -> list[str]:
        """Place the new groups, and return the names of those that had to change their split.

        `replaced` has the key of the slide whose name a new one has taken.
        """
        moved, undealt = [], []
        for group, earlier in zip(groups, self._earlier(groups, replaced), strict=True):
            # A model may have been trained on any of them, so they can no longer test it.
            if split := _given(group) or (earlier[0].split if earlier else None):
                self._place(group, split, earlier)
                if any(each.split != split for each in earlier):
                    moved.append(name_of(group))
            elif usable(group) and any(row.patient for row in group):
                undealt.append(group)

        placed = [group for group in groups if usable(group) and group[0].key in self.slides]
        counted, strata = self._in_turn(placed + undealt, labels)
        before = [own.split if (own := self.slides.get(group[0].key)) else None for group in counted]
        dealt = deal_in_proportion(strata, before, dict(zip(SPLITS, self.proportions, strict=True)))
        for group, was, split in zip(counted, before, dealt, strict=True):
            if not was:
                self._place(group, split, [])
        # Spellings that no slide has any longer move with their look-alikes.
        now = {
            canonical(patient): self.patients[patient] for group in counted for patient in patients_of(group)
        }
        self.patients = {name: now.get(canonical(name), own) for name, own in self.patients.items()}
        return moved

    def fold(self, groups: Sequence[SplitGroup], labels: Labels, options: TileOptions) -> dict[str, int]:
        """The fold of each slide, by key. Patients whom a table reserves for the test have none."""
        name, folds, whole_centres = options.fold_scheme, options.folds, options.whole_centres
        if not (name and folds):
            return {}
        groups = [g for g in groups if usable(g) and g[0].key in self.slides and _given(g) != "test"]
        units: dict[str, list[tuple[SplitGroup, Strata]]] = {}
        for group, strata in zip(*self._in_turn(groups, labels), strict=True):
            unit = self.slides[group[0].key].home if whole_centres else group[0].key
            units.setdefault(unit, []).append((group, strata))
        if len(units) < folds:
            what = "centres" if whole_centres else "known patients"
            raise SetupError(f"{folds} folds need as many {what}, and there are {len(units)}")

        before = [
            _commonest(self.slides[g[0].key].folds.get(name) for g, _ in unit) for unit in units.values()
        ]
        dealt = deal_evenly([[strata for _, strata in unit] for unit in units.values()], before, folds)
        of_unit = dict(zip(units, dealt, strict=True))
        of_slide: dict[str, int] = {}
        for unit, fold in of_unit.items():
            for group, _ in units[unit]:
                own = self.slides[group[0].key]
                self._remember(group, own._replace(folds={**own.folds, name: fold}))
                # A slide away from its patient's home would take its centre into a second fold.
                of_slide |= {r.key: fold for r in group if not whole_centres or of_unit.get(r.centre) == fold}
        return of_slide

    def _earlier(self, groups: Sequence[SplitGroup], replaced: Mapping[str, str]) -> list[list[Assignment]]:
        """Where each group's slides and patients have been, the most seen first."""
        alike = defaultdict(list)
        for patient, assignment in self.patients.items():
            alike[canonical(patient)].append(assignment)

        def of(group: SplitGroup) -> list[Assignment]:
            known = [self.slides[row.key] for row in group if row.key in self.slides]
            known += [each for patient in patients_of(group) for each in alike[canonical(patient)]]
            # A name is the weakest evidence: its new slide may be of a patient who is placed already.
            known = known or [self.slides[old] for r in group if (old := replaced.get(r.key)) in self.slides]
            return sorted(known, key=lambda each: SPLITS.index(each.split))

        return [of(group) for group in groups]

    def _in_turn(self, groups: Sequence[SplitGroup], labels: Labels) -> tuple[list[SplitGroup], list[Strata]]:
        """Stratum by stratum, and within each by lot."""
        strata = stratified(
            ([row.centre for row in own], [label for row in own for label in labels.get(row.key, ())])
            for own in map(usable, groups)
        )
        lots = [digest(f"{self.seed}/{name_of(group)}", "sha256") for group in groups]
        order = sorted(range(len(groups)), key=lambda number: (strata[number].both, lots[number]))
        return [groups[number] for number in order], [strata[number] for number in order]

    def _place(self, group: SplitGroup, split: Split, earlier: Sequence[Assignment]) -> None:
        centres = Counter(row.centre for row in usable(group) or group)
        home = next((each.home for each in earlier if each.home in centres), centres.most_common(1)[0][0])
        folds = {name: fold for each in reversed(earlier) for name, fold in each.folds.items()}
        self._remember(group, Assignment(split, home, folds))

    def _remember(self, group: SplitGroup, assignment: Assignment) -> None:
        self.patients |= dict.fromkeys(patients_of(group), assignment)
        self.slides |= {row.key: assignment for row in group}


def held_out(tiles: pa.Table, centres: Sequence[str]) -> pa.Table:
    """The same rows, split so that `centres` are the test set and the others are train and val.

    A patient with slides both there and elsewhere is used on the side of their home centre only.
    """
    there, at_home = (pc.is_in(tiles[column], pa.array(centres)) for column in ("centre", "home_centre"))
    is_used = pc.and_(pc.equal(there, at_home), pc.is_valid(tiles["home_centre"]))
    return tested_on(tiles, pc.if_else(is_used, there, None))


def tested_on(tiles: pa.Table, chosen: pa.ChunkedArray) -> pa.Table:
    """The same rows, with the `chosen` as the test set. Where that is null, they are in no split."""
    others = pc.if_else(pc.equal(tiles["split"], "test"), "train", tiles["split"])
    return tiles.set_column(tiles.column_names.index("split"), "split", pc.if_else(chosen, "test", others))


def _given(group: SplitGroup) -> Split | None:
    """The split that the cohort table gives."""
    givers = {split: row for row in usable(group) for split in SPLITS if row.split == split}
    if len(givers) > 1:
        (one, first), (other, second), *_ = givers.items()
        raise SetupError(
            f"the cohort table puts {first.slide_id} in {one} and {second.slide_id} in {other}, but they "
            "share a patient or a glass; give them one split, or exclude one with `stainops review`"
        )
    return next(iter(givers), None)


def _commonest(folds: Iterator[int | None]) -> int | None:
    counts = Counter(fold for fold in folds if fold is not None)
    return counts.most_common(1)[0][0] if counts else None


OWN_PATIENT = "slide"

_RECOVERED = ("slide_id", "key", "patient", "centre", "split", "usual_split", "home_centre", "fold")


class SplitHistory(BaseModel):
    """DEST/ledger/tiles/splits.json."""

    splits: Splits = Splits()
    patient_from: str | None = None
    table_patients: dict[str, tuple[str, str | None]] = {}
    """By key: the patient that a table gave, and the one in the slide's record then."""
    keys: dict[str, list[str]] = {}
    """Of the slides that have had each name, oldest first. In format 1, a name is its slide's key."""

    @classmethod
    def read(cls, root: Location) -> Self | None:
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
    def recovered(cls, root: Location, rows: Sequence[SlideRow]) -> Self:
        """From the dataset's indexes, if it has any. Where they differ, the newest is right."""
        history, recorded = cls(), {row.key: row.patient for row in rows}
        try:
            found = [
                (index.provenance, index.distinct(_RECOVERED))
                for index in map(IndexReader, index_files(root))
            ]
            for provenance, slides in sorted(found, key=lambda pair: pair[0].made if pair[0] else ""):
                if provenance:
                    history.adopt(provenance.options.replace(reshuffle=None))
                    history.splits.seed = provenance.seed
                elif upgrades.holds_out_a_centre(slides):
                    raise SetupError("its index holds out a centre, which hides them")
                for slide in slides:
                    history._recall(slide, provenance.options.fold_scheme if provenance else None, recorded)
        except SetupError as error:
            raise SetupError(
                f"the splits in {Ledger(root).splits} are lost, and {error}. Restore the file, or give "
                "--reshuffle SEED to draw new splits"
            ) from None
        return history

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
        """`patients` are given by their `canonical`."""
        splits = self.splits
        splits.slides = {key: own for key, own in splits.slides.items() if key not in keys}
        splits.patients = {
            name: own for name, own in splits.patients.items() if canonical(name) not in patients
        }
        self.table_patients = {
            key: told
            for key, told in self.table_patients.items()
            if key not in keys and not any(name and canonical(name) in patients for name in told)
        }
        holders = {name: [key for key in own if key not in keys] for name, own in self.keys.items()}
        self.keys = {name: own for name, own in holders.items() if own}

    def _by_rule(self, slide_id: str) -> str | None:
        if not self.patient_from:
            return None
        return slide_id if self.patient_from == OWN_PATIENT else patient_from(self.patient_from, slide_id)

    def _recall(self, slide: dict[str, Any], scheme: str | None, recorded: dict[str, str | None]) -> None:
        key, patient = upgrades.indexed_key(slide), slide["patient"]
        self.keys.setdefault(slide["slide_id"], []).append(key)
        if patient and not recorded.get(key):
            self.table_patients[key] = patient, None
        if split := slide["usual_split"] or slide["split"]:
            folds = dict(self.splits.slides[key].folds) if key in self.splits.slides else {}
            folds |= {scheme: slide["fold"]} if scheme and slide["fold"] is not None else {}
            self.splits.slides[key] = assignment = Assignment(split, slide["home_centre"], folds)
            self.splits.patients |= {patient: assignment} if patient else {}
