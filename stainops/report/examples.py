"""Which few slides to show. Only the table is consulted, never storage."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import TypeVar

import numpy as np

from stainops.report.groups import Group
from stainops.stains.density import Floats
from stainops.store.tables import SlideRow

T = TypeVar("T")


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def typical(groups: Sequence[Group], count: int) -> list[SlideRow]:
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
