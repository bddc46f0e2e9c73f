"""Assign patients to splits and folds that stay the same for the life of a dataset.

`group_slides` finds the slides that must share a split. `Splits` assigns each new group, balancing centres
and labels, and remembers every assignment. `hold_out_centres` and `with_test_set` choose another test set
among an index's rows, without changing what is stored. Neither ever trains on a row that the index reserves.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from stainops.archive.cohort.cells import NOT_TEST, canonical_spelling
from stainops.digests import digest
from stainops.errors import SetupError
from stainops.store.memory.facts import linked_groups
from stainops.store.memory.statements import patient_digest
from stainops.store.tables import SlideRow
from stainops.tiles.options import Proportions, TileOptions

Split = Literal["train", "val", "test"]
SplitGroup = Sequence[SlideRow]
"""Slides that must share a split: a patient's slides, their copies and rescans, and so on transitively."""
Labels = Mapping[str, Iterable[str]]
"""The labels on which each slide is balanced, by source key."""
_Names = tuple[str, ...]
T = TypeVar("T")

SPLITS: tuple[Split, ...] = ("train", "val", "test")  # The order is from most to least seen by a model.
_MIN_LABEL_PATIENTS = 3  # A rarer label cannot be balanced across splits.


def group_slides(rows: Sequence[SlideRow]) -> list[SplitGroup]:
    """Return the groups of slides that are linked by a patient, a copy or a rescan.

    The patient ID of a slide that was excluded in review links nothing, because that ID may be the mistake.
    """
    slides = {row.slide_id: row.replace(patient=None) if row.decision == "exclude" else row for row in rows}
    # As a tuple, the patient cannot equal a slide ID.
    linked = linked_groups(
        [
            i,
            *filter(
                None,
                [row.duplicate_of, row.same_glass_as, row.patient and (canonical_spelling(row.patient),)],
            ),
        ]
        for i, row in slides.items()
    )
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

    The other test rows become train, unless they are reserved. Those, and rows for which `chosen` is null,
    are in no split.
    """
    others = pc.if_else(pc.equal(tiles["split"], "test"), "train", tiles["split"])
    others = pc.if_else(tiles["reserved"], pa.scalar(None, pa.string()), others)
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
    """The assignments by `patient_digest`."""
    slides: dict[str, Assignment] = {}
    """The assignments by source key, so that neither a new name nor a corrected patient ID moves a slide."""

    def assign(self, groups: Sequence[SplitGroup], labels: Labels) -> list[str]:
        """Give each new group a split, and return the names of the groups whose split had to change."""
        moved, unassigned = [], []
        for group, earlier in zip(groups, list(map(self._earlier_assignments, groups)), strict=True):
            if _is_barred_from_test(group) and earlier and earlier[0].split == "test":
                moved.append(_group_name(group))
                self.forget([row.source_key for row in group], _patient_digests(group))
                earlier = []
            # A model may have seen any of these slides, so train wins over val, and val over test.
            if split := _table_split(group) or (earlier[0].split if earlier else None):
                self._place(group, split, earlier)
                if any(past.split != split for past in earlier):
                    moved.append(_group_name(group))
            elif _usable_rows(group) and any(row.patient for row in group):
                unassigned.append(group)

        placed = [group for group in groups if _usable_rows(group) and group[0].source_key in self.slides]
        ordered, strata = self._order_and_stratify(placed + unassigned, labels)
        before = [
            stored.split if (stored := self.slides.get(group[0].source_key)) else None for group in ordered
        ]
        shares = dict(zip(SPLITS, self.proportions, strict=True))
        barred: list[Split | None] = ["test" if _is_barred_from_test(group) else None for group in ordered]
        assigned = _assign_in_proportion(strata, before, shares, barred)
        for group, earlier_split, split in zip(ordered, before, assigned, strict=True):
            if not earlier_split:
                self._place(group, split, [])
        return moved

    def assign_folds(
        self, groups: Sequence[SplitGroup], labels: Labels, options: TileOptions
    ) -> dict[str, int]:
        """Give each new group a fold, and return every slide's fold by source key.

        Slides that are reserved for the test get no fold.
        """
        scheme, folds, whole_centres = options.fold_scheme, options.folds, options.whole_centres
        if not (scheme and folds):
            return {}
        reserved = self.reserved_slides(groups, options.hold_out)
        groups = [
            group
            for group in groups
            if group[0].source_key in self.slides
            and any(r.source_key not in reserved for r in _usable_rows(group))
        ]
        units: dict[str, list[tuple[SplitGroup, _Strata]]] = {}
        for group, strata in zip(*self._order_and_stratify(groups, labels), strict=True):
            unit = self.slides[group[0].source_key].home if whole_centres else group[0].source_key
            units.setdefault(unit, []).append((group, strata))
        if len(units) < folds:
            what = "centres" if whole_centres else "known patients"
            raise SetupError(f"{folds} folds need as many {what}, and there are {len(units)}")

        before = [
            _commonest_fold(self.slides[g[0].source_key].folds.get(scheme) for g, _ in unit)
            for unit in units.values()
        ]
        assigned = _assign_evenly([[strata for _, strata in unit] for unit in units.values()], before, folds)
        unit_folds = dict(zip(units, assigned, strict=True))
        slide_folds: dict[str, int] = {}
        for unit, fold in unit_folds.items():
            for group, _ in units[unit]:
                stored = self.slides[group[0].source_key]
                self._remember(group, stored._replace(folds={**stored.folds, scheme: fold}))
                # A slide whose centre is in another fold gets none, or its centre would be in two.
                slide_folds |= {
                    r.source_key: fold for r in group if not whole_centres or unit_folds.get(r.centre) == fold
                }
        return {key: fold for key, fold in slide_folds.items() if key not in reserved}

    def reserved_slides(self, groups: Sequence[SplitGroup], hold_out: Collection[str]) -> set[str]:
        """Return the source keys of the slides that must never be trained on.

        They are those of the held-out centres and their patients, and of the cohort table's test patients.
        """
        reserved = set()
        for group in groups:
            stored = self.slides.get(group[0].source_key)
            is_whole = _table_split(group) == "test" or (stored and stored.home in hold_out)
            reserved |= {row.source_key for row in group if is_whole or row.centre in hold_out}
        return reserved

    def forget(self, source_keys: Collection[str], patients: Collection[str]) -> None:
        """Remove these slides, and the patients with these digests."""
        self.slides = {key: stored for key, stored in self.slides.items() if key not in source_keys}
        self.patients = {key: stored for key, stored in self.patients.items() if key not in patients}

    def _earlier_assignments(self, group: SplitGroup) -> list[Assignment]:
        """Return the stored assignments of a group's slides and patients, in the order of `SPLITS`."""
        known = [self.slides.get(key) for row in group for key in (row.source_key, *row.rescanned)]
        known += map(self.patients.get, _patient_digests(group))
        return sorted(filter(None, known), key=lambda past: SPLITS.index(past.split))

    def _order_and_stratify(
        self, groups: Sequence[SplitGroup], labels: Labels
    ) -> tuple[list[SplitGroup], list[_Strata]]:
        """Return the groups and their strata, sorted by stratum and shuffled by the seed within each."""
        strata = _stratify(
            (
                [row.centre for row in slides],
                [label for row in slides for label in labels.get(row.source_key, ())],
            )
            for slides in map(_usable_rows, groups)
        )
        shuffle_keys = [digest(f"{self.seed}/{_group_name(group)}", "sha256") for group in groups]
        order = sorted(range(len(groups)), key=lambda number: (strata[number].both, shuffle_keys[number]))
        return [groups[number] for number in order], [strata[number] for number in order]

    def _place(self, group: SplitGroup, split: Split, earlier: Sequence[Assignment]) -> None:
        """Put a group in a split, keeping the home centre and folds of its earlier assignments."""
        centres = Counter(row.centre for row in _usable_rows(group) or group)
        # Tissue stays at home in its centre, even if only a scan from elsewhere is still usable.
        homes = {*centres, *(row.centre for row in group if row.same_glass_as)}
        home = next((past.home for past in earlier if past.home in homes), centres.most_common(1)[0][0])
        folds = {name: fold for past in reversed(earlier) for name, fold in past.folds.items()}
        self._remember(group, Assignment(split, home, folds))

    def _remember(self, group: SplitGroup, assignment: Assignment) -> None:
        self.patients |= dict.fromkeys(_patient_digests(group), assignment)
        self.slides |= {row.source_key: assignment for row in group}
        for key in (key for row in group for key in row.rescanned):
            self.slides.pop(key, None)


def _stratify(patients: Iterable[tuple[Iterable[str], Iterable[str]]]) -> list[_Strata]:
    """Return each patient's strata, given their (centres, labels). Very rare labels count as no label."""
    pairs = [(tuple(sorted(set(centres))), tuple(sorted(set(labels)))) for centres, labels in patients]
    sizes = Counter(labels for _, labels in pairs)
    pooled = ((centres, labels if sizes[labels] >= _MIN_LABEL_PATIENTS else ()) for centres, labels in pairs)
    return [_Strata((centres, labels), (centres, None), (None, labels)) for centres, labels in pooled]


def _assign_in_proportion(
    patients: Sequence[_Strata],
    placed: Sequence[T | None],
    shares: Mapping[T, float],
    barred: Sequence[T | None],
) -> list[T]:
    """Return each patient's part, such as a split, filling in those for whom `placed` has None.

    In turn, each patient goes to the part that is furthest below its share of the patient's strata. Two rules
    come before that. A part that should have a patient with these labels and has none is preferred, because
    no model could be scored on them there, unless it is too small to hold every label. A part that is already
    full is chosen last. `barred` has the part, if any, that each patient may not go to.
    """
    sizes = Counter(stratum for strata in patients for stratum in strata)
    labels = len({strata.labels for strata in patients})
    tally = Counter((s, part) for strata, part in zip(patients, placed, strict=True) for s in strata)

    def choose_part(strata: _Strata, bar: T | None) -> T:
        total = sum(1 + sum(tally[stratum, part] for part in shares) for stratum in strata)

        def priority(part: T) -> tuple[bool, bool, float]:
            share, room = shares[part], math.ceil(shares[part] * len(patients))
            is_owed = (
                share * sizes[strata.labels] >= 0.5 and labels <= room and not tally[strata.labels, part]
            )
            count = sum(tally[stratum, part] for stratum in strata)
            return is_owed, tally[strata.everyone, part] < room, share * total - count

        chosen = max((part for part in shares if shares[part] and part != bar), key=priority)
        tally.update((stratum, chosen) for stratum in strata)
        return chosen

    return [
        choose_part(strata, bar) if part is None else part
        for strata, part, bar in zip(patients, placed, barred, strict=True)
    ]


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


def _patient_digests(group: SplitGroup) -> list[str]:
    """Return the digests of a group's patient IDs, except of those that are a slide's name.

    Such an ID identifies nobody: a slide of another patient may later take the same name.
    """
    return [patient_digest(row.patient) for row in group if row.patient and row.patient != row.slide_id]


def _group_name(group: SplitGroup) -> str:
    """Return a group's first patient ID in sorted order or, if it has none, its first slide ID."""
    return min((row.patient for row in group if row.patient), default=group[0].slide_id)


def _table_split(group: SplitGroup) -> Split | None:
    """Return the split that the cohort table gives a group, if any. Raise if it gives several.

    A slide that is held or rejected still reserves its patient for the test, unless a person excluded it.
    """
    row_by_split = {split: row for row in _usable_rows(group) for split in SPLITS if row.split == split}
    stated = {row.split: row for row in _usable_rows(group) if row.split}
    if len(stated if "test" in stated else row_by_split) > 1:
        (split, first), (other, second), *_ = (stated if "test" in stated else row_by_split).items()
        raise SetupError(
            f"{first.slide_id} is in {split} and {second.slide_id} in {other}, by a table or a folder, "
            "but they share a patient or a physical slide; give them one split, or exclude one in review"
        )
    is_reserved = any(r.split == "test" and r.decision != "exclude" and not r.superseded for r in group)
    return next(iter(row_by_split), "test" if is_reserved else None)


def _is_barred_from_test(group: SplitGroup) -> bool:
    """Return whether a group belongs to a training set whose validation patients are left to be drawn."""
    return any(row.split == NOT_TEST for row in _usable_rows(group)) and not _table_split(group)


def _commonest_fold(folds: Iterator[int | None]) -> int | None:
    counts = Counter(fold for fold in folds if fold is not None)
    return counts.most_common(1)[0][0] if counts else None
