"""Confounding: how well a patient's centre alone predicts the target.

Where it predicts well, a model can score by recognising the hospital. The measure is the AUC of predicting
each class by its share in the patient's centre. Small centres raise that by chance, so it is compared with
the same AUC after the patients' centres are shuffled.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainops.archive.cohort.naming_rules import UNKNOWN_CENTRE
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import Statements
from stainops.store.tables import SlideRow
from stainops.tiles.memory import TileMemory
from stainops.tiles.options import TileOptions
from stainops.tiles.targets import Target

_SHUFFLES = 200
_MIN_LEAD = 0.3  # This is the share of the way from the shuffled AUC to 1 that counts as confounding.
_MAX_P_VALUE = 0.05
_MIN_PATIENTS_PER_CENTRE = 2  # With this many on average, a perfect prediction counts even if it is luck.


@dataclass(frozen=True)
class Confounding:
    """How well the centre alone predicts a target."""

    target: str
    auc: float
    shuffled_auc: float
    """The mean AUC after shuffling the centres, which is above 0.5 because small centres fit by chance."""
    is_confounded: bool

    @property
    def finding(self) -> str:
        """A sentence that gives the figure and, for a confounded cohort, what to do."""
        figure = (
            f"the centre alone predicts {self.target} with an AUC of {self.auc:.2f}, "
            f"where shuffled centres give {self.shuffled_auc:.2f}"
        )
        if not self.is_confounded:
            return f"The cohort is not clearly confounded: {figure}."
        return (
            f"The cohort is confounded: {figure}. A model can score well by recognising the hospital. "
            "Test it on centres that it has not seen, with stainops tiles --folds K --whole-centres or "
            "--hold-out CENTRE, and add patients so that each centre has every outcome."
        )


def measure_confounding(target: Target, rows: Sequence[SlideRow]) -> Confounding | None:
    """Return how well the centre predicts the target, or None if there is only one centre or one outcome.

    Each patient counts once for each centre and outcome that their slides have.
    """
    rows = [row for row in rows if row.centre != UNKNOWN_CENTRE]
    cases = {(row.patient or row.slide_id, row.centre, *_outcome(target, row)): None for row in rows}
    known = sorted(case for case in cases if case[2] is not None)
    if not known or target.columns == ("centre",):
        return None
    centres = np.unique([case[1] for case in known], return_inverse=True)[1]
    classes = _classes(target, [case[2:] for case in known])
    if not (centres.any() and classes.any()):
        return None
    auc, rng = _auc(centres, classes), np.random.default_rng(0)
    shuffled = np.array([_auc(rng.permutation(centres), classes) for _ in range(_SHUFFLES)])
    is_large = auc - shuffled.mean() >= _MIN_LEAD * (1 - shuffled.mean()) > 0
    is_certain = np.isclose(auc, 1) and len(centres) >= _MIN_PATIENTS_PER_CENTRE * (centres.max() + 1)
    is_significant = np.mean(shuffled >= auc - 1e-9) <= _MAX_P_VALUE
    name = "the label" if target == Target() else str(target)
    return Confounding(name, auc, float(shuffled.mean()), bool(is_large and (is_significant or is_certain)))


def dataset_confounding(root: Location, rows: Sequence[SlideRow]) -> Confounding | None:
    """Return the confounding of the target that `stainops tiles` last used, or else of the slides' labels."""
    # It is for `stainops tiles` to report a damaged file, or a target that has lost its column.
    with suppress(SetupError):
        if (memory := TileMemory.read(root, rows)) and (statements := Statements.read(root)):
            usable = [row for row in memory.with_facts(rows, statements, Forgotten()) if row.usable]
            return measure_confounding(Target.of(TileOptions.checked(**memory.options or {}), usable), usable)
    return measure_confounding(Target(), [row for row in rows if row.usable])


def _outcome(target: Target, row: SlideRow) -> tuple[Hashable, ...]:
    """Return a slide's (class,), (number,) or (time, event). The first is None if it is unknown."""
    cells = target.cells(row)
    if target.kind == "class":
        return (cells["slide_label"],)
    return (cells.get("value"),) if target.kind == "number" else (cells.get("value"), cells.get("event"))


def _classes(target: Target, outcomes: Sequence[tuple[Hashable, ...]]) -> NDArray[np.intp]:
    """Return a class number for each outcome. Numbers and survival are divided into two halves."""
    values = np.array([outcome[0] for outcome in outcomes])
    if target.kind == "time and event":
        values = _log_rank_scores(values, np.array([outcome[1] for outcome in outcomes]))
    if target.kind != "class":
        middle = np.median(values)
        values = values > middle if middle < values.max() else values >= middle
    return np.unique(values, return_inverse=True)[1]


def _log_rank_scores(times: NDArray[np.float64], events: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return each patient's observed less expected events, which is high for an early event."""
    _, rank, leaving = np.unique(times, return_inverse=True, return_counts=True)
    at_risk = leaving[::-1].cumsum()[::-1]
    return events - (np.bincount(rank, events) / at_risk).cumsum()[rank]


def _auc(centres: NDArray[np.intp], classes: NDArray[np.intp]) -> float:
    """Return the AUC of telling each class from the rest by its share in each centre, as a weighted mean."""
    shape = centres.max() + 1, classes.max() + 1
    cells = np.ravel_multi_index((centres, classes), shape)
    inside = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
    sizes = inside.sum(axis=1, keepdims=True)
    order = np.argsort(inside / sizes, axis=0)
    positives, negatives = (np.take_along_axis(counts, order, 0) for counts in (inside, sizes - inside))
    # A pair within one centre counts as half right. Centres with equal shares come out the same in any order.
    pairs_in_order = (positives * (negatives.cumsum(axis=0) - negatives / 2)).sum(axis=0)
    return float((pairs_in_order / negatives.sum(axis=0)).sum() / len(classes))
