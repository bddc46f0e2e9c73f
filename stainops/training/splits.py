"""Splits by patient, which keep their members for the life of a dataset."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from stainops.training.options import Proportions

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")  # from the most seen by a model to the least


class Case(NamedTuple):
    """A slide whose patient is known."""

    slide_id: str
    patient: str
    centre: str
    labels: frozenset[str]


class Place(NamedTuple):
    split: Split
    home: str
    """The one centre whose leave-one-out fold tests this patient."""


class _Groups(NamedTuple):
    """A patient is balanced against those of the same centres and labels, of either, and against all."""

    both: tuple[tuple[str, ...], tuple[str, ...]]
    centres: object
    labels: object
    everyone: object = None


class Splits(BaseModel):
    """Who is where. Nobody is forgotten, so a slide that leaves and returns finds its place."""

    proportions: Proportions = (0.7, 0.15, 0.15)
    seed: int = 0
    patients: dict[str, Place] = {}
    slides: dict[str, Place] = {}
    """Kept too, so that a corrected patient ID does not move a slide."""

    def assign(self, cases: Iterable[Case]) -> list[str]:
        """Place the new patients. Returns those who turn out to have been in several splits."""
        by_patient: dict[str, list[Case]] = defaultdict(list)
        for case in sorted(cases, key=lambda case: case.slide_id):
            by_patient[case.patient].append(case)

        tally: Counter[tuple[object, Split]] = Counter()
        new, merged = [], []
        for patient, own in by_patient.items():
            known = [self.patients.get(patient), *(self.slides.get(case.slide_id) for case in own)]
            if not (earlier := [place for place in known if place]):
                new.append(own)
                continue
            if len({place.split for place in earlier}) > 1:
                merged.append(patient)
            # A model may have been trained on any of them, so they can no longer test it.
            split = min((place.split for place in earlier), key=SPLITS.index)
            self._place(own, split, [place.home for place in earlier])
            tally.update((group, split) for group in _groups(own))

        sizes: Counter[object] = Counter(group for own in by_patient.values() for group in _groups(own))
        for own in sorted(new, key=lambda own: (_groups(own).both, self._lot(own[0].patient))):
            split = self._neediest(_groups(own), tally, sizes)
            self._place(own, split, [])
            tally.update((group, split) for group in _groups(own))
        return merged

    def _place(self, own: Sequence[Case], split: Split, homes: Sequence[str]) -> None:
        centres = Counter(case.centre for case in own)
        home = next((home for home in homes if home in centres), centres.most_common(1)[0][0])
        self.patients[own[0].patient] = place = Place(split, home)
        self.slides |= {case.slide_id: place for case in own}

    def _neediest(
        self, groups: _Groups, tally: Counter[tuple[object, Split]], sizes: Counter[object]
    ) -> Split:
        """The split that is furthest below its share, summed over the groups that a patient is in.

        One that is owed a patient of these labels and has none comes first: it could score no model on them.
        """
        total = sum(1 + sum(tally[group, split] for split in SPLITS) for group in groups)
        need = {
            split: (
                share * sizes[groups.labels] >= 0.5 and not tally[groups.labels, split],
                share * total - sum(tally[group, split] for group in groups),
            )
            for split, share in zip(SPLITS, self.proportions, strict=True)
            if share
        }
        return max(need, key=need.__getitem__)

    def _lot(self, patient: str) -> bytes:
        return hashlib.sha256(f"{self.seed}/{patient}".encode()).digest()


def _groups(own: Sequence[Case]) -> _Groups:
    centres = tuple(sorted({case.centre for case in own}))
    labels = tuple(sorted({label for case in own for label in case.labels}))
    return _Groups((centres, labels), (centres, None), (None, labels))


def held_out(tiles: pa.Table, centre: str) -> pa.Table:
    """The same rows, split so that `centre` is the test set and the others are train and val.

    A patient with slides both there and elsewhere is used on the side of their home centre only.
    """
    there, at_home = pc.equal(tiles["centre"], centre), pc.equal(tiles["home_centre"], centre)
    elsewhere = pc.if_else(pc.equal(tiles["split"], "test"), "train", tiles["split"].cast(pa.string()))
    split = pc.if_else(pc.equal(there, at_home), pc.if_else(there, "test", elsewhere), None)
    return tiles.set_column(tiles.column_names.index("split"), "split", split)
