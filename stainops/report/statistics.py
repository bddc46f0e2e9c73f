"""The usable slides, as arrays, and their statistics by centre or by label.

Where each slide stands, and the lists of those that call for a look.

Every centre, even one with no usable slide, ranked by how far its colour lies from the rest.

Which few slides to show. Only the table is consulted, never storage.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np

from stainops.report.probes import MIN_PATIENTS, Prediction, predict
from stainops.stains.density import Floats, Matrix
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


Standing = Literal["usable", "held", "rejected", "failed"]


@dataclass(frozen=True)
class Concern:
    """All the slides of one kind: failed, rejected, held, or usable but flagged."""

    kind: str
    rows: list[SlideRow]

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Each reason or flag with its number of slides, commonest first."""
        if self.kind == "flagged":
            return Counter(flag for row in self.rows for flag in row.flags).most_common()
        return Counter(why(row) or "" for row in self.rows).most_common()


def standing(row: SlideRow) -> Standing:
    if row.status != "done":
        return row.status
    return "usable" if row.usable else "held"


def why(row: SlideRow) -> str | None:
    """What keeps a slide from being usable."""
    return row.held if row.status == "done" else row.reason


def concerns(rows: Sequence[SlideRow]) -> list[Concern]:
    return [
        *(Concern(kind, [r for r in rows if standing(r) == kind]) for kind in ("failed", "rejected", "held")),
        Concern("flagged", [row for row in rows if standing(row) == "usable" and row.flags]),
    ]


@dataclass(frozen=True)
class Centre:
    name: str
    counts: Counter[Standing]
    usable: Group | None
    distance: Change[float] | None
    """The ΔE between the mean colour of its usable slides and that of all others, if there are both."""

    @property
    def has_failed(self) -> bool:
        return self.counts["failed"] == self.counts.total()


def ranked_centres(rows: Sequence[SlideRow]) -> list[Centre]:
    """Those with no usable slide first, and then the furthest from the rest after normalisation."""
    counts: dict[str, Counter[Standing]] = defaultdict(Counter)
    for row in rows:
        counts[row.centre][standing(row)] += 1
    slides = usable_slides(rows)
    groups = {group.name: group for group in slides.split("centre")} if slides else {}
    distances = {name: _from_the_rest(group, slides) for name, group in groups.items() if slides}
    centres = [Centre(name, counts[name], groups.get(name), distances.get(name)) for name in sorted(counts)]
    return sorted(centres, key=lambda c: (c.usable is not None, -c.distance.after if c.distance else 0))


def _from_the_rest(centre: Group, slides: Group) -> Change[float] | None:
    others = 1 - len(centre.rows) / len(slides.rows)
    if not others:
        return None
    # The mean of all slides lies between the centre's and the rest's, at the others' share of the way.
    offsets = np.subtract(centre.colour, slides.colour) / others
    return Change(*np.linalg.norm(offsets, axis=1).tolist())


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def typical_slides(groups: Sequence[Group], count: int) -> list[SlideRow]:
    """The most typical slide of each group, then the next of each, up to `count`.

    Of too many groups, the choice runs from the darkest to the palest. It never looks at the result.
    """
    chosen = evenly(sorted(groups, key=lambda group: group.colour.before[0]), count)
    chosen.sort(key=lambda group: group.name)
    labels = Counter(row.label for group in chosen for row in group.rows)
    turns = zip_longest(*(_typical_first(group, labels)[:count] for group in chosen))
    return [row for row in chain.from_iterable(turns) if row][:count]


def oddest_first(groups: Sequence[Group]) -> list[Group]:
    """By how far their normalised NMI is from the median group's. Those too small to judge come last."""
    usual = np.median([group.nmi.after.mean() for group in groups])
    return sorted(groups, key=lambda group: (group.is_small, -abs(group.nmi.after.mean() - usual)))


def _typical_first(group: Group, labels: Counter[str | None]) -> list[SlideRow]:
    """Unflagged slides of the commonest label lead, so that like is shown beside like."""
    flagged = [bool(row.flags) for row in group.rows]
    rarity = [-labels[row.label] for row in group.rows]
    return [group.rows[i] for i in np.lexsort(np.array([from_median(group.lab.before), rarity, flagged]))]


def from_median(lab: Floats) -> Floats:
    """Each slide's ΔE from the median slide."""
    return np.linalg.norm(lab[:, :3] - np.median(lab[:, :3], axis=0), axis=1)
