"""How well a slide's colour alone tells which group it is in, such as its centre or its label.

What an encoder's features give away: the centre, and the label at a centre that is new to a model.

Each measure is computed for all patients, and then without each in turn. That jackknife gives its interval,
and, as two sets of features of the same tiles lose the same patient, that of their difference too.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats

from stainops.stains.density import Floats, Mask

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


NEIGHBOURS = 15
_PENALTY = 100  # on the weights of a linear probe of standardised features
_QUERIES = 1024  # tiles whose neighbours are sought at once


@dataclass(frozen=True, eq=False)
class Design:
    """The patient, centre and label of each tile, each numbered from 0."""

    patient: Indices
    centre: Indices
    label: Indices

    @cached_property
    def _members(self) -> sparse.csr_array:
        count = len(self.patient)
        return sparse.csr_array((np.ones(count), (self.patient, np.arange(count))))

    def sums(self, values: Mask | Indices) -> Floats:
        """The sum of a value of each tile: over all, and then without each patient."""
        return values.sum() - np.r_[0, self._members @ values]

    def interval(self, jackknife: Floats, least: float = 0) -> Score:
        """At 95%, and between `least` and 1."""
        value, others = jackknife[0], jackknife[1:][np.isfinite(jackknife[1:])]
        freedom = max(len(others) - self.centre.max() - 1, 1)
        reach = stats.t.ppf(0.975, freedom) * np.sqrt((len(others) - 1) * others.var())
        return Score(float(value), float(max(value - reach, least)), float(min(value + reach, 1)))


def standardised(features: Floats) -> Floats:
    centred = features - features.mean(axis=0, dtype=np.float64)
    return centred / np.maximum(centred.std(axis=0), 1e-6 * np.abs(features).max() + 1e-30)


def centre_guessed(features: Floats, design: Design) -> Floats:
    """The share of tiles whose centre a linear probe names, having seen only other patients.

    All centres weigh the same, so chance is one over their number.
    """
    centre, fold = design.centre, folds_by_patient(design.centre, design.patient)
    right = np.empty(len(centre), bool)
    for held in (fold == number for number in np.unique(fold)):
        right[held] = probe(features, centre, held).argmax(axis=1) == centre[held]
    return _mean([_ratio(design.sums(right & own), design.sums(own)) for own in _each(centre)])


def robustness_index(features: Floats, design: Design) -> Floats | None:
    """PathoROB's A / (A + B), over each tile's nearest neighbours by cosine among other patients' tiles.

    A counts those with the tile's label at another centre, and B those with another label at its centre.
    None if the tiles allow only one of the two.
    """
    patient, centre, label = design.patient, design.centre, design.label
    cells = np.unique(np.column_stack([centre, label]), axis=0)
    if any(len(np.unique(column)) == len(cells) for column in cells.T):
        return None
    tile, other = _neighbours(features, patient)
    same_label, same_centre = label[tile] == label[other], centre[tile] == centre[other]

    def pairs(wanted: Mask) -> Floats:
        """Without a patient, a pair goes whichever end of it is theirs."""
        ends = np.bincount(np.r_[tile[wanted], other[wanted]], minlength=len(patient))
        return design.sums(ends) - wanted.sum()

    biological, confounded = pairs(same_label & ~same_centre), pairs(same_centre & ~same_label)
    index = _ratio(biological, biological + confounded)
    return index if np.isfinite(index).sum() > 2 else None


def left_out_scores(features: Floats, design: Design) -> Floats:
    """(tiles, labels): what a linear probe says of each tile, having seen only the other centres."""
    scores = np.empty((len(features), design.label.max() + 1))
    for held in _each(design.centre):
        scores[held] = probe(features, design.label, held)
    return scores


def mean_auc(scores: Floats, design: Design) -> Floats | None:
    """Over the centres, of the mean AUC of each label against the rest. None if no centre can be judged.

    A label counts at a centre that has other labels too, if the other centres can teach it.
    """
    aucs = []
    for own in _each(design.centre):
        here, taught = set(design.label[own]), set(design.label[~own])
        if len(here) > 1 and len(taught) > 1 and (shared := sorted(here & taught)):
            aucs.append(_mean([_auc(scores[:, n], design.label == n, own, design) for n in shared]))
    return _mean(aucs) if aucs else None


def probe(features: Floats, target: Indices, held: Mask) -> Floats:
    """(held tiles, classes) probabilities, by logistic regression on the others. Classes weigh the same."""
    from sklearn.linear_model import LogisticRegression

    scores, seen = np.zeros((held.sum(), target.max() + 1)), np.unique(target[~held])
    if len(seen) > 1:
        model = LogisticRegression(C=1 / _PENALTY, class_weight="balanced", max_iter=2000)
        scores[:, seen] = model.fit(features[~held], target[~held]).predict_proba(features[held])
    return scores


def _neighbours(features: Floats, patient: Indices) -> tuple[Indices, Indices]:
    """Pairs of a tile and one of its neighbours."""
    units = (features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)).astype(np.float32)
    count, nearest = min(NEIGHBOURS, len(units) - np.bincount(patient).max()), []
    for start in range(0, len(units), _QUERIES):
        queries = slice(start, start + _QUERIES)
        distance = np.where(patient[queries, None] == patient, np.inf, -units[queries] @ units.T)
        nearest.append(np.argpartition(distance, count - 1, axis=1)[:, :count].flatten())
    return np.arange(len(units)).repeat(count), np.concatenate(nearest)


def _auc(score: Floats, is_positive: Mask, among: Mask, design: Design) -> Floats:
    positive, negative = is_positive & among, ~is_positive & among

    def wins(kept: Mask) -> float:
        ranks, count = stats.rankdata(score[kept]), positive[kept].sum()
        return ranks[positive[kept]].sum() - count * (count + 1) / 2

    won = np.full(design.patient.max() + 2, wins(among))
    for patient in np.unique(design.patient[among]):
        won[1 + patient] = wins(among & (design.patient != patient))
    return _ratio(won, design.sums(positive) * design.sums(negative))


def _each(numbers: Indices) -> list[Mask]:
    return [numbers == number for number in np.unique(numbers)]


def _ratio(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole > 0)


def _mean(jackknives: list[Floats]) -> Floats:
    """A term that cannot do without some patient is, for that patient, as uncertain as a coin."""
    return np.nan_to_num(jackknives, nan=0.5).mean(axis=0)
