"""report.html: one self-contained page that says whether a dataset came out well."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import jinja2

from stainops.report import charts, findings, selection
from stainops.report.concerns import FLAG_MEANINGS, concerns
from stainops.report.groups import Group, Grouping, done_slides
from stainops.report.prediction import MIN_PATIENTS
from stainops.report.thumbnails import MASK_COLOURS, Thumbnails
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.tables import SlideRow

PAIRS = 12
CARDS = 4  # in a row
MAX_FURTHEST = 100
SHORT_LIST = 20  # rows that are taken in at a glance
MAX_GROUPS = 500
MAX_LISTED = 20_000  # slides of each kind: failed, rejected and flagged


def write_report(dataset: Dataset, rows: Sequence[SlideRow]) -> Location:
    """Write DEST/report.html from the table, and from the previews of a fixed number of slides."""
    slides = done_slides(rows)
    page = _template().render(
        name=dataset.root.name,
        manifest=dataset.manifest,
        written=datetime.now(UTC),
        total=len(rows),
        concerns=concerns(rows),
        verdict=findings.overall(slides, len(rows)),
        slides=slides,
        **(_evidence(dataset, slides) if slides else {}),
    )
    report = dataset.root / "report.html"
    report.write(page.encode(errors="backslashreplace"))
    return report


def _evidence(dataset: Dataset, slides: Group) -> dict[str, Any]:
    centres, labels = Grouping.of(slides, "centre"), Grouping.of(slides, "label")
    pairs = sorted(selection.typical(centres.groups, PAIRS), key=lambda row: row.centre)
    cards = CARDS if len(slides.rows) <= MAX_FURTHEST else 2 * CARDS
    ranked = selection.furthest(slides, min(MAX_FURTHEST, len(slides.rows) // 2))
    furthest = ranked[:cards]
    shown = {row.slide_id for row, _ in furthest}
    flagged = selection.varied_flags(
        [row for row in slides.rows if row.flags and row.slide_id not in shown], cards
    )
    ordinary = selection.evenly([row for row in pairs if not row.flags and row.slide_id not in shown], CARDS)
    return {
        "centres": centres,
        "labels": labels,
        "pairs": pairs,
        "ranked": ranked,
        "furthest": furthest,
        "flagged": flagged,
        "ordinary": ordinary,
        "thumbnails": Thumbnails(dataset, [*pairs, *flagged, *(row for row, _ in furthest)]),
    }


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stainops.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "charts": charts,
        "findings": findings,
        "selection": selection,
        "FLAG_MEANINGS": FLAG_MEANINGS,
        "MASK_COLOURS": MASK_COLOURS,
        "MAX_GROUPS": MAX_GROUPS,
        "MAX_LISTED": MAX_LISTED,
        "MIN_PATIENTS": MIN_PATIENTS,
        "SHORT_LIST": SHORT_LIST,
    }
    environment.filters |= {"counted": _counted, "figure": _figure}
    return environment.get_template("page.html")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _figure(value: float | None, style: str = ".3f") -> str:
    return "–" if value is None else format(value, style)
