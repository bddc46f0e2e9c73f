"""The usable slides, as arrays, and their statistics by centre or by label."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np

from stainops.report.prediction import MIN_PATIENTS, Prediction, predict
from stainops.stains.density import Floats
from stainops.stains.sample import Matrix
from stainops.stains.vectors import angle, unit
from stainops.store.tables import CentreRow, SlideRow

T = TypeVar("T")
Key = Literal["centre", "label"]


class Change(NamedTuple, Generic[T]):
    before: T
    after: T


@dataclass(frozen=True, eq=False)
class Group:
    """One or more usable slides: a centre's, a label's, or all of them."""

    name: str
    rows: list[SlideRow]

    @cached_property
    def lab(self) -> Change[Floats]:
        """(slide, 6): the mean of L, a and b over tissue, then their SDs."""
        return Change(self._column("lab_before"), self._column("lab_after"))

    @cached_property
    def nmi(self) -> Change[Floats]:
        return Change(self._column("nmi_before"), self._column("nmi_after"))

    @cached_property
    def nmi_summary(self) -> CentreRow:
        return CentreRow.of(self.name, self.rows)

    @cached_property
    def stains(self) -> Floats:
        """(slide, 3, 2): each slide's haematoxylin and eosin vectors."""
        return np.dstack([self._column("haematoxylin"), self._column("eosin")])

    @cached_property
    def mean_stains(self) -> Matrix:
        return unit(self.stains.mean(axis=0))

    @cached_property
    def colour(self) -> Change[Floats]:
        """The mean L, a and b."""
        return Change(*(lab[:, :3].mean(axis=0) for lab in self.lab))

    @property
    def spread(self) -> Change[float]:
        """The mean ΔE of a slide from the group's mean colour."""
        return Change(*(_mean_distance(lab[:, :3]) for lab in self.lab))

    @cached_property
    def patients(self) -> list[Hashable]:
        """Whose each slide is. A slide of no known patient counts as a patient of its own."""
        return [row.patient or (row.slide_id,) for row in self.rows]

    @property
    def unknown_patients(self) -> int:
        return sum(not row.patient for row in self.rows)

    @cached_property
    def is_small(self) -> bool:
        return len(set(self.patients)) < MIN_PATIENTS

    def degrees_from(self, matrix: Matrix) -> Floats:
        return angle(self.mean_stains, matrix[:, :2])

    def split(self, key: Key) -> list["Group"]:
        """By name. Slides without a label are in no group of labels."""
        members = defaultdict(list)
        for row in self.rows:
            if (name := getattr(row, key)) is not None:
                members[name].append(row)
        return [Group(name, members[name]) for name in sorted(members)]

    def _column(self, name: str) -> Floats:
        return np.array([getattr(row, name) for row in self.rows], np.float64)


@dataclass(frozen=True)
class Grouping:
    """The slides by centre or by label."""

    key: Key
    groups: list[Group]
    prediction: Change[Prediction] | None
    """None if there are no two groups large enough to judge."""

    @classmethod
    def of(cls, slides: Group, key: Key) -> Self:
        named = [i for i, row in enumerate(slides.rows) if getattr(row, key) is not None]
        names, patients = [getattr(slides.rows[i], key) for i in named], [slides.patients[i] for i in named]
        before, after = (predict(lab[named], names, patients) for lab in slides.lab)
        return cls(key, slides.split(key), Change(before, after) if before and after else None)

    @property
    def slides(self) -> int:
        return sum(len(group.rows) for group in self.groups)

    @property
    def gap(self) -> Change[float] | None:
        """The root mean square ΔE between the mean colours of two groups, of those large enough to judge."""
        colours = np.array([group.colour for group in self.groups if not group.is_small])
        if len(colours) < 2:
            return None
        return Change(*np.sqrt(2 * colours.var(axis=0, ddof=1).sum(axis=-1)).tolist())

    def largest(self, count: int) -> list[Group]:
        """Still by name."""
        chosen = set(sorted(self.groups, key=lambda group: -len(group.rows))[:count])
        return [group for group in self.groups if group in chosen]


def usable_slides(rows: Iterable[SlideRow]) -> Group | None:
    usable = [row for row in rows if row.usable]
    return Group("All slides", usable) if usable else None


def _mean_distance(points: Floats) -> float:
    return float(np.linalg.norm(points - points.mean(axis=0), axis=1).mean())
