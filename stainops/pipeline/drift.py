"""Has a centre's staining changed? Its new slides are compared with all its earlier ones."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from stainops.stains.density import Floats
from stainops.store.tables import SlideRow

MIN_HISTORY = 3
CONFIDENCE = 0.99
# Among thousands of slides any shift is significant, so it must also be large enough to matter.
MIN_NMI_SHIFT = 0.05
MIN_DEGREES = 3.0


@dataclass(frozen=True)
class Drift:
    centre: str
    measure: str
    shift: float
    limit: float
    new_slides: int
    earlier_slides: int

    def __str__(self) -> str:
        return (
            f"centre {self.centre} has drifted: the {self.measure} of its {self.new_slides} new slides is "
            f"{self.shift:.3g} from that of its {self.earlier_slides} earlier ones (limit {self.limit:.3g})"
        )


def find_drift(rows: Iterable[SlideRow], new_ids: Collection[str]) -> list[Drift]:
    """`rows` are the usable slides."""
    centres: dict[str, tuple[list[SlideRow], list[SlideRow]]] = defaultdict(lambda: ([], []))
    for row in rows:
        centres[row.centre][row.slide_id in new_ids].append(row)
    drifts = []
    for centre, (earlier, new) in sorted(centres.items()):
        if not new or len(earlier) < MIN_HISTORY:
            continue
        for measure, column, unit, least in [
            ("NMI", "nmi_before", 1.0, MIN_NMI_SHIFT),
            # Between unit vectors this close, the distance is the angle in radians.
            ("haematoxylin angle", "haematoxylin", np.degrees(1), MIN_DEGREES),
            ("eosin angle", "eosin", np.degrees(1), MIN_DEGREES),
        ]:
            history, arrivals = (
                np.vstack([getattr(row, column) for row in part]) * unit for part in (earlier, new)
            )
            shift = float(np.linalg.norm(arrivals.mean(axis=0) - history.mean(axis=0)))
            limit = max(_by_chance(history, len(arrivals)), least)
            if shift > limit:
                drifts.append(Drift(centre, measure, shift, limit, len(new), len(earlier)))
    return drifts


def _by_chance(history: Floats, count: int) -> float:
    """How far the mean of `count` more slides can lie from the history's: a prediction interval."""
    from scipy.special import stdtrit

    spread = np.sqrt(history.var(axis=0, ddof=1).sum())
    return float(
        stdtrit(len(history) - 1, (1 + CONFIDENCE) / 2) * spread * np.sqrt(1 / count + 1 / len(history))
    )
