"""How well a slide's colour alone tells which group it is in, such as its centre or its label."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Floats

MIN_PATIENTS = 3  # with one held out, two are left to show how much the group varies
FOLDS = 10
_PRIOR_PATIENTS = 6  # the covariance starts from a round one that weighs as much as these
_LEAST_VARIANCE = 1e-4  # Lab units squared
_BATCH = 4096  # slides scored against every group at once
_Z_95 = 1.96

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Score:
    """The share of right guesses, with all groups weighing the same, and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Prediction:
    score: Score
    groups: int
    patients: int

    @property
    def chance(self) -> float:
        return 1 / self.groups

    @property
    def lead(self) -> float:
        return self.score.value - self.chance

    @property
    def beats_chance(self) -> bool:
        return self.score.low > self.chance

    def clearly_below(self, other: "Prediction") -> bool:
        """Whether the gap between two scores is more than their intervals explain, by Newcombe's rule."""
        own, others = self.score, other.score
        return others.value - own.value > math.hypot(own.high - own.value, others.value - others.low)


def predict(colours: Floats, groups: Sequence[str], patients: Sequence[Hashable]) -> Prediction | None:
    """Guess each slide's group from its row of `colours`, having seen only other patients.

    Groups of under `MIN_PATIENTS` are left out. None if that leaves fewer than two.
    """
    sizes = Counter(group for group, _ in set(zip(groups, patients, strict=True)))
    judged = [i for i, group in enumerate(groups) if sizes[group] >= MIN_PATIENTS]
    group, patient = _numbered([groups[i] for i in judged]), _numbered([patients[i] for i in judged])
    if not group.any():
        return None
    colours, count = colours[judged], int(group.max()) + 1

    # A patient counts once in a group, however many slides they have there.
    _, pair, slides = np.unique(patient * count + group, return_inverse=True, return_counts=True)
    weight = 1 / slides[pair]

    fold = folds_by_patient(group, patient)
    right = np.empty(len(group), bool)
    for held in (fold == number for number in np.unique(fold)):
        right[held] = _guess(colours[~held], group[~held], weight[~held], colours[held]) == group[held]
    members = np.bincount(group, weight)
    accuracy = float(np.mean(np.bincount(group, weight * right) / members))
    return Prediction(_wilson(accuracy, count**2 / np.sum(1 / members)), count, int(patient.max()) + 1)


def _numbered(names: Sequence[Hashable]) -> Indices:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.intp)


def folds_by_patient(group: Indices, patient: Indices) -> Indices:
    """Deal the patients out like cards, one group after another, so that every fold has its share."""
    first_slides = np.unique(patient, return_index=True)[1]
    turn = np.argsort(np.argsort(group[first_slides], kind="stable"))
    return turn[patient] % FOLDS


def _guess(known: Floats, group: Indices, weight: Floats, unknown: Floats) -> Indices:
    """Linear discriminant analysis with equal priors: the nearest mean, by Mahalanobis distance."""
    names, group = np.unique(group, return_inverse=True)
    sums = np.column_stack([np.bincount(group, weight * column) for column in known.T])
    means = sums / np.bincount(group, weight)[:, None]
    offsets = known - means[group]
    scatter = (offsets.T * weight) @ offsets
    variance = np.trace(scatter) / len(scatter) / weight.sum() + _LEAST_VARIANCE
    slopes = np.linalg.solve(scatter + _PRIOR_PATIENTS * variance * np.eye(len(scatter)), means.T)
    intercepts = np.sum(means.T * slopes, axis=0) / 2
    batches = np.array_split(unknown, len(unknown) // _BATCH + 1)
    return names[np.concatenate([(batch @ slopes - intercepts).argmax(axis=1) for batch in batches])]


def _wilson(share: float, trials: float) -> Score:
    doubt = _Z_95**2 / trials
    middle = (share + doubt / 2) / (1 + doubt)
    reach = math.sqrt(max(doubt * share * (1 - share), 0) + doubt**2 / 4) / (1 + doubt)
    return Score(share, max(middle - reach, 0), min(middle + reach, 1))
