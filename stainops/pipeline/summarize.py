"""Stage 4: the tables, the report, and what a run has to say for itself."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stainops.errors import StorageError
from stainops.pipeline.drift import Drift, find_drift
from stainops.store.index import Index
from stainops.store.tables import CentreRow, SlideRow, by_centre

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
