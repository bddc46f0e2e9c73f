"""Probes: simple classifiers that measure how much some features reveal of a centre or a label.

The report probes the colour of slides (`predict`), and the audit probes an encoder's features of tiles
(`centre_accuracy`). Both use `_cross_validate`, which holds out whole patients, and differ only in their
classifier. The audit's other measures are `robustness_index`, `mean_auc`, and the test in `shortcut.py`.

Every measure is an `Estimate`, whose interval comes from a jackknife over patients.

The report is written after every run, so scikit-learn, which is optional and slow to import, is imported only
inside the audit's functions.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from stainops.stains.density import Floats, Mask

Indices = NDArray[np.intp]
Learner = Callable[[Mask, Mask], Floats]
"""It trains on the tiles of the first mask, and returns (tiles, labels) probabilities for the second's."""

MIN_PATIENTS = 3  # With one patient held out, two are left to show how much the group varies.
_FOLDS = 10
_UNSEEN_PATIENTS = 4  # An accuracy's interval allows for this many more patients, all right or all wrong.
_PRIOR_PATIENTS = 6  # The covariance is shrunk to a spherical one that weighs as much as this many patients.
_MIN_VARIANCE = 1e-4  # in Lab units squared
_SLIDES_AT_ONCE = 4096
_L2_PENALTY = 100  # on the weights of a logistic regression of standardised features
_NEIGHBOURS = 15
_TILES_AT_ONCE = 1024


@dataclass(frozen=True)
class Score:
    """The value of a measure, and the two ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        """Format all three numbers alike, as in "0.80 (0.75 to 0.85)"."""
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True, eq=False)
class Estimate:
    """A measure that lies between 0 and 1, with the jackknife that gives its confidence interval."""

    jackknife: Floats
    """The (1 + patients,) values of the measure: with all patients, and then without each in turn."""
    groups: int
    """The number of centres or labels, each of which costs the interval a degree of freedom."""
    min_reach: float = 0
    """The least share of the way from the value to 0, and to 1, that the interval covers."""

    @property
    def value(self) -> float:
        return float(self.jackknife[0])

    def score(self, lowest: float = 0, highest: float = 1) -> Score:
        """Return the value with its Student's t interval, clipped to lie between `lowest` and `highest`."""
        value, replicates = self.jackknife[0], self.jackknife[1:][np.isfinite(self.jackknife[1:])]
        standard_error = np.sqrt((len(replicates) - 1) * replicates.var())
        margin = stdtrit(max(len(replicates) - self.groups, 1), 0.975) * standard_error
        below, above = max(margin, self.min_reach * value), max(margin, self.min_reach * (1 - value))
        return Score(float(value), float(max(value - below, lowest)), float(min(value + above, highest)))

    def change_from(self, before: "Estimate") -> Score:
        """Return the difference from another estimate on the same patients, with a paired interval."""
        return Estimate(self.jackknife - before.jackknife, self.groups).score(lowest=-1)


@dataclass(frozen=True)
class Prediction:
    """How well colour predicts a slide's centre or label, as a balanced accuracy."""

    accuracy: Estimate
    patients: int

    @cached_property
    def score(self) -> Score:
        return self.accuracy.score()

    @property
    def chance(self) -> float:
        return 1 / self.accuracy.groups

    @property
    def lead_over_chance(self) -> float:
        return self.score.value - self.chance

    @property
    def beats_chance(self) -> bool:
        return self.score.low > self.chance

    def is_clearly_below(self, other: "Prediction") -> bool:
        """Return whether the whole interval of the change from `other`, on the same patients, is negative."""
        return self.accuracy.change_from(other.accuracy).high < 0


@dataclass(frozen=True, eq=False)
class Design:
    """The patient, centre and label of each tile of an audit, as (tiles,) arrays of numbers from 0."""

    patient: Indices
    centre: Indices
    label: Indices

    @property
    def centres(self) -> int:
        return int(self.centre.max()) + 1

    @property
    def has_rival_label(self) -> Mask:
        """Whether each tile's centre also has tiles of another label."""
        centres = np.unique(np.column_stack([self.centre, self.label]), axis=0)[:, 0]
        return np.bincount(centres)[self.centre] > 1

    def jackknife_sum(self, values: Mask | Indices | Floats) -> Floats:
        """Return the sum of a value of each tile: over all patients, and then without each in turn."""
        return values.sum() - np.r_[0, np.bincount(self.patient, values)]


def predict(colours: Floats, groups: Sequence[str], patients: Sequence[Hashable]) -> Prediction | None:
    """Measure how well (slides, d) colours predict the group, such as the centre, of unseen patients' slides.

    Groups with fewer than `MIN_PATIENTS` are left out. Return None if that leaves fewer than two groups.
    """
    sizes = Counter(group for group, _ in set(zip(groups, patients, strict=True)))
    kept = [i for i, group in enumerate(groups) if sizes[group] >= MIN_PATIENTS]
    group, patient = _factorize([groups[i] for i in kept]), _factorize([patients[i] for i in kept])
    if not group.any():
        return None
    # A patient counts once in a group, however many slides they have there.
    _, pair, slides = np.unique(patient * len(sizes) + group, return_inverse=True, return_counts=True)
    weight = 1 / slides[pair]
    accuracy = _cross_validate(partial(_discriminant, colours[kept], group, weight), group, patient, weight)
    return Prediction(accuracy, int(patient.max()) + 1)


def centre_accuracy(features: Floats, design: Design) -> Estimate:
    """Measure how well (tiles, d) features predict the centre of unseen patients' tiles."""

    def classify(held_out: Mask) -> Indices:
        return logistic_regression(features, design.centre, ~held_out, held_out).argmax(axis=1)

    return _cross_validate(classify, design.centre, design.patient, np.ones(len(features)))


def robustness_index(features: Floats, design: Design) -> Estimate | None:
    """Return PathoROB's A / (A + B), over each tile's nearest neighbours among other patients' tiles.

    A counts the neighbours with the tile's label at another centre, and B those with another label at its
    centre. Return None if the design allows only one of the two kinds.
    """
    patient, centre, label = design.patient, design.centre, design.label
    combinations = np.unique(np.column_stack([centre, label]), axis=0)
    if any(len(np.unique(column)) == len(combinations) for column in combinations.T):
        return None
    tile, neighbour = _neighbours(features, patient)
    same_label, same_centre = label[tile] == label[neighbour], centre[tile] == centre[neighbour]

    def count_pairs(wanted: Mask) -> Floats:
        # Leaving out a patient removes a pair if either of its tiles is theirs.
        ends = np.bincount(np.r_[tile[wanted], neighbour[wanted]], minlength=len(patient))
        return design.jackknife_sum(ends) - wanted.sum()

    biological, confounded = count_pairs(same_label & ~same_centre), count_pairs(same_centre & ~same_label)
    index = _ratio(biological, biological + confounded)
    return Estimate(index, design.centres) if np.isfinite(index).sum() > 2 else None


def label_probabilities(learn: Learner, design: Design) -> Floats:
    """Return (tiles, labels) probabilities, each from a model that was trained at the other centres."""
    probabilities = np.empty((len(design.label), design.label.max() + 1))
    for held_out in _masks(design.centre):
        probabilities[held_out] = learn(~held_out, held_out)
    return probabilities


def mean_auc(scores: Floats, design: Design) -> Estimate | None:
    """Return the one-against-rest AUC of (tiles, labels) scores, averaged over labels and then centres.

    A label counts at a centre if that centre has other labels too, and the other centres could teach it.
    Return None if no label counts anywhere.
    """
    aucs = []
    for centre in _masks(design.centre):
        tested, taught = set(design.label[centre]), set(design.label[~centre])
        if len(tested) > 1 and len(taught) > 1 and (shared := sorted(tested & taught)):
            by_label = [
                jackknife_auc(scores[:, label], design.label == label, centre, design) for label in shared
            ]
            aucs.append(np.mean(by_label, axis=0))
    return Estimate(np.mean(aucs, axis=0), design.centres) if aucs else None


def standardise(features: Floats) -> Floats:
    """Return (n, d) features with a mean of 0 and an SD of 1 in each column that is not constant."""
    centred = features - features.mean(axis=0, dtype=np.float64)
    return centred / np.maximum(centred.std(axis=0), 1e-6 * np.abs(features).max() + 1e-30)


def logistic_regression(features: Floats, target: Indices, training: Mask, tested: Mask) -> Floats:
    """Return (tested rows, classes) probabilities from a logistic regression on the training rows.

    Every class weighs the same. If the training rows have only one class, all probabilities are zero.
    """
    from sklearn.linear_model import LogisticRegression

    probabilities, seen = np.zeros((tested.sum(), target.max() + 1)), np.unique(target[training])
    if len(seen) > 1:
        model = LogisticRegression(C=1 / _L2_PENALTY, class_weight="balanced", max_iter=2000)
        model.fit(features[training], target[training])
        probabilities[:, seen] = model.predict_proba(features[tested])
    return probabilities


def jackknife_auc(score: Floats, is_positive: Mask, among: Mask, design: Design) -> Floats:
    """Return the jackknife of the AUC of the tiles `among`. It is 0.5 wherever only one class is left."""
    positive, negative = is_positive & among, ~is_positive & among
    rank = np.unique(score, return_inverse=True)[1]

    def pairs_in_order(group: Indices) -> Floats:
        """Count each tile's pairs with the other class in its group, in which the positive is higher."""
        start, counts = group * len(rank), np.zeros(len(rank))
        key = start + rank
        for own, other, end in ((positive, negative, start), (negative, positive, start + len(rank))):
            place = partial(np.searchsorted, np.sort(key[other]))
            counts[own] = np.abs((place(key[own]) + place(key[own], "right")) / 2 - place(end[own]))
        return counts

    # Leaving out a patient removes each pair that has a tile of theirs. A pair of two is removed only once.
    pairs, own_pairs = pairs_in_order(np.zeros_like(rank)), pairs_in_order(design.patient)
    wins = pairs.sum() / 2 - np.r_[0, np.bincount(design.patient, pairs - own_pairs / 2)]
    return _ratio(wins, design.jackknife_sum(positive) * design.jackknife_sum(negative), undefined=0.5)


def patient_folds(group: Indices, patient: Indices, count: int) -> Indices:
    """Return each row's fold. Patients are dealt out one group after another, which stratifies the folds."""
    first_rows = np.unique(patient, return_index=True)[1]
    turn = np.argsort(np.argsort(group[first_rows], kind="stable"))
    return turn[patient] % count


def _cross_validate(
    classify: Callable[[Mask], Indices], group: Indices, patient: Indices, weight: Floats
) -> Estimate:
    """Return a classifier's balanced accuracy on patients that it has not seen. Chance is 1 / groups.

    `classify` is given a mask of the rows that are held out. It trains on the others, and returns its guess
    of each held-out row's group. `weight` is how much each row counts within its group. The jackknife leaves
    out a patient's guesses, and does not train the classifier again.
    """
    is_right = np.empty(len(group), bool)
    for held_out in _masks(patient_folds(group, patient, _FOLDS)):
        is_right[held_out] = classify(held_out) == group[held_out]
    right, total = np.bincount(group, weight * is_right), np.bincount(group, weight)
    recall, groups = right / total, len(total)

    # Leaving out a patient changes the recall of their own groups only, so no (patients, groups) array
    # is needed.
    pairs, pair = np.unique(patient * groups + group, return_inverse=True)
    pair_patient, pair_group = np.divmod(pairs, groups)
    right_without = right[pair_group] - np.bincount(pair, weight * is_right)
    recall_without = _ratio(right_without, total[pair_group] - np.bincount(pair, weight), undefined=0.5)
    shifts = np.bincount(pair_patient, recall_without - recall[pair_group]) / groups

    # A jackknife sees no uncertainty in a group whose guesses are all right, even if that is only three. The
    # interval therefore has a least width, set by the number of patients in equal groups that would give the
    # same precision.
    effective_patients = groups**2 / np.sum(1 / np.bincount(pair_group))
    min_reach = _UNSEEN_PATIENTS / (effective_patients + _UNSEEN_PATIENTS)
    return Estimate(recall.mean() + np.r_[0, shifts], groups, min_reach)


def _discriminant(features: Floats, group: Indices, weight: Floats, held_out: Mask) -> Indices:
    """Guess the groups of the held-out rows by linear discriminant analysis of the others.

    The priors are equal, so the guess is the group whose mean is nearest by Mahalanobis distance.
    """
    training, weight = features[~held_out], weight[~held_out]
    seen, group = np.unique(group[~held_out], return_inverse=True)
    sums = np.column_stack([np.bincount(group, weight * column) for column in training.T])
    means = sums / np.bincount(group, weight)[:, None]
    offsets = training - means[group]
    scatter = (offsets.T * weight) @ offsets
    variance = np.trace(scatter) / len(scatter) / weight.sum() + _MIN_VARIANCE
    slopes = np.linalg.solve(scatter + _PRIOR_PATIENTS * variance * np.eye(len(scatter)), means.T)
    intercepts = np.sum(means.T * slopes, axis=0) / 2
    batches = np.array_split(features[held_out], held_out.sum() // _SLIDES_AT_ONCE + 1)
    return seen[np.concatenate([(batch @ slopes - intercepts).argmax(axis=1) for batch in batches])]


def _neighbours(features: Floats, patient: Indices) -> tuple[Indices, Indices]:
    """Return two arrays of rows, which pair each tile with its nearest by cosine among other patients'."""
    units = (features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)).astype(np.float32)
    count, nearest = min(_NEIGHBOURS, len(units) - np.bincount(patient).max()), []
    for start in range(0, len(units), _TILES_AT_ONCE):
        queries = slice(start, start + _TILES_AT_ONCE)
        distance = np.where(patient[queries, None] == patient, np.inf, -units[queries] @ units.T)
        nearest.append(np.argpartition(distance, count - 1, axis=1)[:, :count].flatten())
    return np.arange(len(units)).repeat(count), np.concatenate(nearest)


def _factorize(names: Sequence[Hashable]) -> Indices:
    """Return a number from 0 for each name, in the order in which the names first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.intp)


def _masks(numbers: Indices) -> list[Mask]:
    """Return a mask of the rows that have each distinct number."""
    return [numbers == number for number in np.unique(numbers)]


def _ratio(part: NDArray[np.number], whole: NDArray[np.number], undefined: float = np.nan) -> Floats:
    return np.divide(part, whole, out=np.full(len(whole), undefined), where=whole > 0)
