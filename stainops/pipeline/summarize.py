"""Has a centre's staining changed? Its new slides are compared with all its earlier ones.

Stage 4: the tables, the report, and what a run has to say for itself.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stainops.errors import StorageError
from stainops.stains.density import Floats
from stainops.store.index import Index
from stainops.store.tables import CentreRow, SlideRow, by_centre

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


log = logging.getLogger(__name__)

NMI_HEADINGS = (
    "centre",
    "slides",
    "mean before",
    "SD before",
    "CV before",
    "mean after",
    "SD after",
    "CV after",
)


@dataclass(frozen=True)
class Summary:
    ended: list[SlideRow]
    """The slides that this run processed or refused."""
    unchanged: int
    centres: list[CentreRow]
    """Over the usable slides of the whole dataset, as is `overall`."""
    overall: CentreRow | None
    drifts: list[Drift]
    unsaved: str | None
    """Why the tables or the report could not be written, if so."""

    @property
    def failures(self) -> list[SlideRow]:
        return [row for row in self.ended if row.status == "failed"]

    @property
    def succeeded(self) -> bool:
        return not self.failures and not self.unsaved

    @property
    def headline(self) -> str:
        counts = Counter(row.status for row in self.ended)
        return (
            f"{counts['done']} done, {counts['rejected']} rejected, {counts['failed']} failed, "
            f"{self.unchanged} already finished"
        )

    def nmi_table(self) -> list[list[str]]:
        """Rows of text under `NMI_HEADINGS`. The last is for all centres together."""
        return [
            [centre, str(slides), *("–" if value is None else f"{value:.3f}" for value in nmi)]
            for centre, slides, *nmi in [*self.centres, *filter(None, [self.overall])]
        ]


def summarize(index: Index, ended: Sequence[str], unchanged: int) -> Summary:
    rows = {row.slide_id: row for row in index.sorted_rows()}
    usable = [row for row in rows.values() if row.usable]
    unsaved = None
    try:
        write_summaries(index)
    except StorageError as error:
        log.error("The tables and the report are left for the next run: %s", error)
        unsaved = str(error)
    summary = Summary(
        ended=[rows[slide_id] for slide_id in ended],
        unchanged=unchanged,
        centres=by_centre(usable),
        overall=CentreRow.of("all centres", usable) if usable else None,
        drifts=find_drift(usable, set(ended)),
        unsaved=unsaved,
    )
    for row in summary.ended:
        if row.held:
            log.warning("%s is held out of training: %s", row.slide_id, row.held)
        elif row.same_glass_as not in (None, row.slide_id):
            log.warning("%s shows the same glass as %s; they share a split", row.slide_id, row.same_glass_as)
    for centre, slides, *nmi in summary.nmi_table():
        log.info(
            "NMI of %s, %s slides: mean %s, SD %s, CV %s before; mean %s, SD %s, CV %s after",
            centre,
            slides,
            *nmi,
        )
    for drift in summary.drifts:
        log.warning("%s", drift)
    log.info("%s", summary.headline)
    return summary


def write_summaries(index: Index) -> None:
    """Write the tables and the report, unless they are up to date."""
    root = index.dataset.root
    if index.changed or not all((root / name).entry() for name in ("report.html", "centres.parquet")):
        from stainops.report.page import write_report

        index.save()
        write_report(index.dataset, index.sorted_rows())
        index.end()
