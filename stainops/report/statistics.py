"""The statistics in the report, computed from the rows of slides.parquet without reading storage.

A `Group` holds some usable slides as arrays, and a `Grouping` splits all of them by centre or by label.
`ranked_centres` and `problem_lists` also cover the slides that are not usable. `typical_slides` chooses the
few slides that are pictured.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np

from stainops.report.probes import MIN_PATIENTS, Prediction, predict
from stainops.stains.density import Floats, Matrix
from stainops.stains.vectors import angle, unit
from stainops.store.memory.facts import linked_groups
from stainops.store.tables import CentreRow, SlideRow

T = TypeVar("T")
GroupBy = Literal["centre", "label"]
Status = Literal["usable", "held", "rejected", "failed"]


class BeforeAfter(NamedTuple, Generic[T]):
    """A pair of values: one before normalisation, and one after."""

    before: T
    after: T


@dataclass(frozen=True, eq=False)
class Group:
    """One or more usable slides: a centre's, a label's, or all of them."""

    name: str
    rows: list[SlideRow]

    @cached_property
    def lab(self) -> BeforeAfter[Floats]:
        """The (slides, 6) colours of the tissue: the means of L, a and b, and then their SDs."""
        return BeforeAfter(self._column("lab_before"), self._column("lab_after"))

    @cached_property
    def nmi(self) -> BeforeAfter[Floats]:
        return BeforeAfter(self._column("nmi_before"), self._column("nmi_after"))

    @cached_property
    def nmi_summary(self) -> CentreRow:
        """The mean, SD and CV of the slides' NMI, as in centres.parquet."""
        return CentreRow.of(self.name, self.rows)

    @cached_property
    def mean_stains(self) -> Matrix:
        """The (3, 2) mean of the slides' stain matrices, with columns of unit length."""
        return unit(np.dstack([self._column("haematoxylin"), self._column("eosin")]).mean(axis=0))

    @cached_property
    def colour(self) -> BeforeAfter[Floats]:
        """The mean L, a and b over the group's slides."""
        return BeforeAfter(*(lab[:, :3].mean(axis=0) for lab in self.lab))

    @property
    def spread(self) -> BeforeAfter[float]:
        """The mean ΔE of a slide from the group's mean colour."""
        offsets = (lab[:, :3] - colour for lab, colour in zip(self.lab, self.colour, strict=True))
        return BeforeAfter(*(float(np.linalg.norm(offset, axis=1).mean()) for offset in offsets))

    @cached_property
    def patients(self) -> list[Hashable]:
        """A key for the patient of each slide.

        Scans of one physical slide share a patient. Any other slide whose patient is unknown has its own.
        """
        keys = [row.patient or (_first_scan(row),) for row in self.rows]
        scans = [(key, row.same_glass_as) for key, row in zip(keys, self.rows, strict=True)]
        linked = linked_groups([key, (first,)] for key, first in scans if first)
        return [min(linked.get(key, [key]), key=repr) for key in keys]

    @property
    def slides_without_patient(self) -> int:
        return sum(not row.patient for row in self.rows)

    @cached_property
    def is_small(self) -> bool:
        """Whether the group has too few patients to be included in a prediction."""
        return len(set(self.patients)) < MIN_PATIENTS

    def degrees_from(self, matrix: Matrix) -> Floats:
        """Return the angles of the group's mean haematoxylin and eosin from those of a stain matrix."""
        return angle(self.mean_stains, matrix[:, :2])

    def split(self, by: GroupBy) -> list["Group"]:
        """Return a group for each centre or label, sorted by name. Unlabelled slides are in no label's."""
        members = defaultdict(list)
        for row in self.rows:
            if (name := getattr(row, by)) is not None:
                members[name].append(row)
        return [Group(name, members[name]) for name in sorted(members)]

    def _column(self, name: str) -> Floats:
        return np.array([getattr(row, name) for row in self.rows], np.float64)


@dataclass(frozen=True)
class Grouping:
    """The usable slides split by centre or by label, and how well their colour predicts the group."""

    by: GroupBy
    groups: list[Group]
    prediction: BeforeAfter[Prediction] | None
    """The accuracy of the colour probe, or None if fewer than two groups have enough patients."""

    @classmethod
    def of(cls, slides: Group, by: GroupBy) -> Self:
        named = [i for i, row in enumerate(slides.rows) if getattr(row, by) is not None]
        names, patients = [getattr(slides.rows[i], by) for i in named], [slides.patients[i] for i in named]
        before, after = (predict(lab[named], names, patients) for lab in slides.lab)
        return cls(by, slides.split(by), BeforeAfter(before, after) if before and after else None)

    @property
    def slide_count(self) -> int:
        return sum(len(group.rows) for group in self.groups)

    @property
    def gap(self) -> BeforeAfter[float] | None:
        """The RMS ΔE between the mean colours of two groups, or None if fewer than two are large enough."""
        colours = np.array([group.colour for group in self.groups if not group.is_small])
        if len(colours) < 2:
            return None
        return BeforeAfter(*np.sqrt(2 * colours.var(axis=0, ddof=1).sum(axis=-1)).tolist())

    def largest(self, count: int) -> list[Group]:
        """Return the `count` groups with the most slides, sorted by name."""
        chosen = set(sorted(self.groups, key=lambda group: -len(group.rows))[:count])
        return [group for group in self.groups if group in chosen]


@dataclass(frozen=True)
class Centre:
    """A row of the report's ranking of centres. The centre need not have a usable slide."""

    name: str
    counts: Counter[Status]
    usable: Group | None
    distance: BeforeAfter[float] | None
    """The ΔE between the mean colours of its usable slides and of all others, or None if either is empty."""

    @property
    def all_failed(self) -> bool:
        return self.counts["failed"] == self.counts.total()


@dataclass(frozen=True)
class ProblemList:
    """All the slides with one kind of problem: failed, rejected, held, or usable but flagged."""

    kind: str
    rows: list[SlideRow]

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Each reason or flag with its number of slides, commonest first."""
        if self.kind == "flagged":
            return Counter(flag for row in self.rows for flag in row.flags).most_common()
        return Counter(why_unusable(row) or "" for row in self.rows).most_common()


def usable_slides(rows: Iterable[SlideRow]) -> Group | None:
    """Return all usable slides as one group, or None if there are none."""
    usable = [row for row in rows if row.usable]
    return Group("All slides", usable) if usable else None


def shown_status(row: SlideRow) -> Status:
    """Return a slide's status as the report shows it, where "done" is split into "usable" and "held"."""
    if row.status != "done":
        return row.status
    return "usable" if row.usable else "held"


def why_unusable(row: SlideRow) -> str | None:
    return row.held if row.status == "done" else row.reason


def problem_lists(rows: Sequence[SlideRow]) -> list[ProblemList]:
    """Return the lists of failed, rejected, held and flagged slides, leaving out those that are empty."""
    lists = {kind: ProblemList(kind, []) for kind in ("failed", "rejected", "held", "flagged")}
    for row in rows:
        if (status := shown_status(row)) != "usable" or row.flags:
            lists["flagged" if status == "usable" else status].rows.append(row)
    return [problems for problems in lists.values() if problems.rows]


def ranked_centres(rows: Sequence[SlideRow]) -> list[Centre]:
    """Return all centres: first any with no usable slide, then by falling distance after normalisation."""
    counts: dict[str, Counter[Status]] = defaultdict(Counter)
    for row in rows:
        counts[row.centre][shown_status(row)] += 1
    slides = usable_slides(rows)
    groups = {group.name: group for group in slides.split("centre")} if slides else {}
    distances = {name: _distance_from_rest(group, slides) for name, group in groups.items() if slides}
    centres = [Centre(name, counts[name], groups.get(name), distances.get(name)) for name in sorted(counts)]
    return sorted(centres, key=lambda c: (c.usable is not None, -c.distance.after if c.distance else 0))


def typical_slides(groups: Sequence[Group], count: int, *, skip_rescans: bool = False) -> list[SlideRow]:
    """Return up to `count` slides: the most typical of each group, then the next of each, and so on.

    If there are more groups than `count`, they are taken at even steps from the darkest to the palest.
    Only the colours before normalisation are used, so that good results are not cherry-picked.
    With `skip_rescans`, only one scan of a physical slide is returned, even if a group then has none.
    """
    by_lightness = sorted(groups, key=lambda group: group.colour.before[0])
    steps = np.linspace(0, len(groups) - 1, min(count, len(groups))).round().astype(int)
    chosen = sorted((by_lightness[i] for i in steps), key=lambda group: group.name)
    labels = Counter(row.label for group in chosen for row in group.rows)
    key = _first_scan if skip_rescans else attrgetter("slide_id")
    shown: dict[str, SlideRow] = {}
    queues = [(row for row in _typical_first(group, labels) if key(row) not in shown) for group in chosen]
    for queue in queues * count:
        if len(shown) < count and (row := next(queue, None)):
            shown[key(row)] = row
    return list(shown.values())


def oddest_first(groups: Sequence[Group]) -> list[Group]:
    """Sort groups by how far their NMI after normalisation is from the median group's, small groups last."""
    median = np.median([group.nmi.after.mean() for group in groups])
    return sorted(groups, key=lambda group: (group.is_small, -abs(group.nmi.after.mean() - median)))


def distances_from_median(lab: Floats) -> Floats:
    """Return each slide's ΔE from the median colour, given the (slides, 6) colours of `Group.lab`."""
    return np.linalg.norm(lab[:, :3] - np.median(lab[:, :3], axis=0), axis=1)


def _first_scan(row: SlideRow) -> str:
    """Return an ID that all scans of one physical slide share."""
    return row.same_glass_as or row.slide_id


def _distance_from_rest(centre: Group, slides: Group) -> BeforeAfter[float] | None:
    share_of_rest = 1 - len(centre.rows) / len(slides.rows)
    if not share_of_rest:
        return None
    # The mean of all slides lies on the line from the centre's mean to the rest's, at this share of the way.
    offsets = np.subtract(centre.colour, slides.colour) / share_of_rest
    return BeforeAfter(*np.linalg.norm(offsets, axis=1).tolist())


def _typical_first(group: Group, labels: Counter[str | None]) -> list[SlideRow]:
    """Sort a group's slides: unflagged first, then by how common their label is, then by typical colour.

    Preferring the commonest label makes the pictures of different centres show like tissue.
    """
    flagged = [bool(row.flags) for row in group.rows]
    rarity = [-labels[row.label] for row in group.rows]
    order = np.lexsort(np.array([distances_from_median(group.lab.before), rarity, flagged]))
    return [group.rows[i] for i in order]
