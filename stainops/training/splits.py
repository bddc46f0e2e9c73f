"""Splits and folds by patient, which keep their members for the life of a dataset."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from stainops.archive.labelling import gist
from stainops.errors import SetupError
from stainops.training.balancing import Strata, deal_evenly, deal_in_proportion, stratified
from stainops.training.grouping import SplitGroup, name_of, patients_of, usable
from stainops.training.options import Proportions, TileOptions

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
        now = {gist(patient): self.patients[patient] for group in counted for patient in patients_of(group)}
        self.patients = {name: now.get(gist(name), own) for name, own in self.patients.items()}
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
            alike[gist(patient)].append(assignment)

        def of(group: SplitGroup) -> list[Assignment]:
            known = [self.slides[row.key] for row in group if row.key in self.slides]
            known += [each for patient in patients_of(group) for each in alike[gist(patient)]]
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
        lots = [hashlib.sha256(f"{self.seed}/{name_of(group)}".encode()).digest() for group in groups]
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
