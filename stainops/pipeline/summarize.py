"""Stage 4: write the tables and the report, and return a `Summary` of the run.

The summary includes any drift: each centre's new slides are compared with all its earlier ones.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stainops import notebook
from stainops.errors import StorageError, counted
from stainops.pipeline.erasure import erase_withdrawn
from stainops.report.findings import HeldCentres, held_centres
from stainops.slides.verdict import SCALE, describe_amount
from stainops.stains.density import Floats
from stainops.store.display import dataset_html
from stainops.store.images.moves import place_tiffs
from stainops.store.index import Index
from stainops.store.ledger import Ledger
from stainops.store.tables import CentreRow, SlideRow, by_centre
from stainops.tiles.bags.folders import update_bag_tables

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

_MIN_HISTORY = 3  # earlier slides that a centre needs to be tested for drift
_CONFIDENCE = 0.99
# Among thousands of slides any shift is significant, so it must also be large enough to matter.
_MIN_NMI_SHIFT = 0.05
_MIN_DEGREES = 3.0


@dataclass(frozen=True)
class Drift:
    """A change in a centre's staining: the mean `measure` of its new slides has shifted beyond `limit`."""

    centre: str
    measure: str
    shift: float
    limit: float
    new_slides: int
    earlier_slides: int

    def __str__(self) -> str:
        return (
            f"centre {self.centre} has drifted: the {self.measure} of its "
            f"{counted(self.new_slides, 'new slides')} is {self.shift:.3g} from that of its "
            f"{self.earlier_slides} earlier ones (limit {self.limit:.3g})"
        )


@dataclass(frozen=True)
class Summary:
    """The outcome of a run, as `stainops.run` returns it."""

    ended: list[SlideRow]
    """The rows of the slides that this run processed or refused."""
    unchanged: int
    """The number of listed slides that were already finished."""
    centres: list[CentreRow]
    """The NMI of each centre, over the usable slides of the whole dataset."""
    overall: CentreRow | None
    """The NMI over all usable slides, or None if there are none."""
    drifts: list[Drift]
    unsaved: str | None
    """Why the tables or the report could not be written, or a TIFF moved, or None if all went well."""
    held_centres: HeldCentres | None = None
    """The centres of the dataset that the stain check mostly holds, with the command that keeps them."""
    set_aside: Sequence[str] = ()
    """The IDs of the dataset's failed files that a reviewer has excluded. They do not count as failures."""
    usable: int = 0
    """The number of slides in the whole dataset that go into training."""
    held: int = 0
    """The number of slides in the whole dataset that are held, and on which nobody has decided."""
    ledger: Ledger | None = None
    """The dataset's ledger, from which a notebook shows a few pictures."""

    @property
    def failures(self) -> list[SlideRow]:
        return [row for row in self.ended if row.status == "failed" and row.slide_id not in self.set_aside]

    @property
    def succeeded(self) -> bool:
        """Whether no slide failed, and the tables and the report were written."""
        return not self.failures and not self.unsaved

    @property
    def headline(self) -> str:
        """One line that counts the slides by outcome."""
        counts = Counter(row.status for row in self.ended)
        return (
            f"{counts['done']} done, {counts['rejected']} rejected, {len(self.failures)} failed, "
            f"{self.unchanged} already finished"
        ) + (f", {len(self.set_aside)} set aside" if self.set_aside else "")

    def nmi_table(self) -> list[list[str]]:
        """Return rows of text for `NMI_HEADINGS`: one for each centre, and a last for all together."""
        return [
            [centre, str(slides), *("–" if value is None else f"{value:.3f}" for value in nmi)]
            for centre, slides, *nmi in [*self.centres, *filter(None, [self.overall])]
        ]

    def __repr__(self) -> str:
        return f"<Summary: {self.headline}>"

    def _repr_html_(self) -> str:
        problems = [(row.slide_id, "failed", row.reason) for row in self.failures]
        problems += [(row.slide_id, "rejected", row.reason) for row in self.ended if row.status == "rejected"]
        problems += [(row.slide_id, "held", row.held) for row in self.ended if row.held]
        nmi = self.nmi_table()
        return notebook.card(
            "The run succeeded" if self.succeeded else "The run left work undone",
            self.headline,
            notebook.facts({"not saved": self.unsaved}),
            notebook.table(("slide", "outcome", "reason"), problems),
            notebook.table(("drift",), [(drift,) for drift in self.drifts]),
            dataset_html(self.ledger) if self.ledger else "",
            notebook.table(("NMI by centre", *NMI_HEADINGS[1:]), nmi[-1:] + nmi[:-1]),
        )


def summarize(index: Index, ended: Sequence[str], unchanged: int) -> Summary:
    """Write the tables and the report, and log and return the summary. `ended` are this run's slide IDs."""
    rows = {row.slide_id: row for row in index.sorted_rows()}
    usable = [row for row in rows.values() if row.usable]
    unsaved = None
    try:
        write_summaries(index)
    except StorageError as error:
        log.error("The tables, the report or the moves of TIFFs are left for the next run: %s", error)
        unsaved = str(error)
    summary = Summary(
        ended=[rows[slide_id] for slide_id in ended],
        unchanged=unchanged,
        centres=by_centre(usable),
        overall=CentreRow.of("all centres", usable) if usable else None,
        drifts=find_drift(usable, set(ended)),
        unsaved=unsaved,
        held_centres=held_centres(list(rows.values()), index.dataset.root.url),
        set_aside=sorted(index.set_aside),
        usable=len(usable),
        held=sum(bool(row.held and not row.decision) for row in rows.values()),
        ledger=index.dataset.ledger,
    )
    if held := summary.held_centres:
        log.warning("%s %s %s", held.finding, held.advice, held.command)
    for row in summary.ended:
        if row.held:
            log.warning("%s is held out of training: %s", row.slide_id, row.held)
        elif row.same_glass_as not in (None, row.slide_id):
            log.warning("%s is a rescan of %s; they share a split", row.slide_id, row.same_glass_as)
    _warn_of_scales(usable, set(ended))
    for centre, count, *nmi in summary.nmi_table():
        line = "NMI of %s, %s: mean %s, SD %s, CV %s before; mean %s, SD %s, CV %s after"
        log.info(line, centre, counted(int(count), "slides"), *nmi)
    for drift in summary.drifts:
        log.warning("%s", drift)
    log.info("%s", summary.headline)
    return summary


def write_summaries(index: Index) -> None:
    """Write the tables and the report, unless they are up to date, and put each TIFF where it belongs."""
    root = index.dataset.root
    if index.changed or not all((root / name).entry() for name in ("report.html", "centres.parquet")):
        from stainops.report.page import write_report

        save_tables(index)
        update_bag_tables(index.dataset)
        write_report(index.dataset, index.sorted_rows())
        if index.forgotten.unfinished:
            index.remember_forgotten(index.forgotten.replace(unfinished=None))
        index.end()
    place_tiffs(index)


def save_tables(index: Index, unfinished: Iterable[str] = ()) -> None:
    """Write the tables. This comes after the erasure of what they no longer say, which compares with them."""
    erase_withdrawn(index)
    index.save(unfinished=unfinished)


def find_drift(rows: Iterable[SlideRow], new_ids: Collection[str]) -> list[Drift]:
    """Return each drift between a centre's new and earlier slides. `rows` must be the usable slides."""
    centres: dict[str, tuple[list[SlideRow], list[SlideRow]]] = defaultdict(lambda: ([], []))
    for row in rows:
        centres[row.centre][row.slide_id in new_ids].append(row)
    drifts = []
    for centre, (earlier, new) in sorted(centres.items()):
        if not new or len(earlier) < _MIN_HISTORY:
            continue
        for measure, column, unit, min_shift in [
            ("NMI", "nmi_before", 1.0, _MIN_NMI_SHIFT),
            # Between unit vectors this close, the distance is the angle in radians.
            ("haematoxylin angle", "haematoxylin", np.degrees(1), _MIN_DEGREES),
            ("eosin angle", "eosin", np.degrees(1), _MIN_DEGREES),
        ]:
            history, arrivals = (
                np.vstack([getattr(row, column) for row in part]) * unit for part in (earlier, new)
            )
            shift = float(np.linalg.norm(arrivals.mean(axis=0) - history.mean(axis=0)))
            limit = max(_prediction_limit(history, len(arrivals)), min_shift)
            if shift > limit:
                drifts.append(Drift(centre, measure, shift, limit, len(new), len(earlier)))
    return drifts


def _warn_of_scales(rows: Iterable[SlideRow], new_ids: Collection[str]) -> None:
    """Warn of each new slide whose scale is in doubt, and in one line of the earlier ones nobody has kept."""
    advice = "give the true mpp in --table"
    earlier = []
    for row in (row for row in rows if SCALE in row.flags):
        if row.slide_id in new_ids:
            amount = describe_amount(SCALE, row.amounts[SCALE])
            log.warning("The scale of %s may be wrong: %s; %s", row.slide_id, amount, advice)
        elif not row.decision:
            earlier.append(row.slide_id)
    if earlier:
        others = f" and {len(earlier) - 1} more" if earlier[1:] else ""
        log.warning("The scale of %s%s may be wrong; %s, or keep in review", earlier[0], others, advice)


def _prediction_limit(history: Floats, count: int) -> float:
    """Return how far the mean of `count` new slides may be from that of `history` by chance alone.

    This is the half-width of a prediction interval. `history` has the shape (slides, components).
    """
    from scipy.special import stdtrit

    spread = np.sqrt(history.var(axis=0, ddof=1).sum())
    return float(
        stdtrit(len(history) - 1, (1 + _CONFIDENCE) / 2) * spread * np.sqrt(1 / count + 1 / len(history))
    )
