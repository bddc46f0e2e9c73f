"""The shortcut test: what a model loses when, in its training data, the label goes with the centre.

The centres and the labels are each dealt into two sides. For *confounded* training, a centre keeps all tiles
of its own side's labels, and one in nine of the others. With two centres and two labels, nine in ten of a
label's tiles then come from one centre. *Fair* training keeps as many tiles, whatever their label. Both
are tested on other patients, whose labels are balanced in every centre, so knowing the centre is no help.
"""

import numpy as np

from stainops.report.probes import Design, Estimate, Indices, Learner, Score, jackknife_auc, patient_folds
from stainops.stains.density import Floats, Mask

_FOLDS = 5
_DRAWS = 5
_KEPT_OF_OTHER_SIDE = 1 / 9


def shortcut_test(
    learn: Learner, design: Design, folds: Indices | None = None, draws: int = _DRAWS
) -> tuple[Estimate, Estimate] | tuple[None, None]:
    """Return the AUC after confounded and after fair training, or Nones unless two centres have two labels.

    Each AUC is the mean over `draws` deals of the sides, in both directions, and over the labels, each
    against the rest. `folds` gives each tile's fold, and must keep a patient's tiles together. The deals
    depend only on the design, so the results of two learners can be compared in pairs.
    """
    among = design.has_rival_label
    if len(np.unique(design.centre[among])) < 2:
        return None, None
    if folds is None:
        folds = patient_folds(design.centre * (design.label.max() + 1) + design.label, design.patient, _FOLDS)
    labels, rng = np.unique(design.label[among]), np.random.default_rng(0)

    def auc(kept: Mask) -> Floats:
        scores = np.zeros((len(kept), design.label.max() + 1))
        for fold in np.unique(folds[among]):
            tested = among & (folds == fold)
            scores[tested] = learn(among & kept & ~tested, tested)
        by_label = [jackknife_auc(scores[:, label], design.label == label, among, design) for label in labels]
        return np.mean(by_label, axis=0)

    confounded, fair = [], []
    for _ in range(draws):
        same_side = _sides(design.centre, among, rng) == _sides(design.label, among, rng)
        lot = rng.random(len(among))
        confounded += [auc(favoured | (lot < _KEPT_OF_OTHER_SIDE)) for favoured in (same_side, ~same_side)]
        fair.append(auc(lot < (1 + _KEPT_OF_OTHER_SIDE) / 2))
    return Estimate(np.mean(confounded, axis=0), design.centres), Estimate(
        np.mean(fair, axis=0), design.centres
    )


def share_regained(raw: Estimate, confounded: Estimate, fair: Estimate) -> Score | None:
    """Return how far a preprocessing takes the confounded AUC, from that of raw tiles to its own fair AUC.

    Return None unless that fair AUC is clearly the higher, for the share would divide by about zero.
    """
    loss = fair.jackknife - raw.jackknife
    if fair.change_from(raw).low <= 0 or loss.min() <= 0:
        return None
    return Estimate((confounded.jackknife - raw.jackknife) / loss, raw.groups).score(-np.inf, np.inf)


def _sides(group: Indices, among: Mask, rng: np.random.Generator) -> Mask:
    """Deal the groups of the tiles `among` into two halves, and return whether each tile is in the first."""
    return np.isin(group, rng.permutation(np.unique(group[among]))[::2])
