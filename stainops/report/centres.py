"""Every centre, even one with no usable slide, ranked by how far its colour lies from the rest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stainops.report.concerns import Standing, standing
from stainops.report.groups import Change, Group, usable_slides
from stainops.store.tables import SlideRow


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
