"""report.html: one static page that says whether a dataset came out well, and shows each of its slides.

What the page's script knows of every slide. It comes from the rows alone, and names no patient.
"""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, get_args

import jinja2

from stainops.report import charts, findings
from stainops.report.audit import Audit
from stainops.report.picture import embedded_pairs
from stainops.report.probes import MIN_PATIENTS
from stainops.report.statistics import (
    Group,
    Grouping,
    Standing,
    concerns,
    from_median,
    oddest_first,
    ranked_centres,
    standing,
    typical_slides,
    usable_slides,
    why,
)
from stainops.slides.verdict import FLAG_MEANINGS, how_much
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.ledger import EXAMPLE, NORMALIZED, OVERLAY, THUMBNAIL
from stainops.store.previews import MASK_COLOURS
from stainops.store.tables import SlideRow

PAIRS = 6
SHORT_LIST = 20  # rows that are taken in at a glance
MAX_GROUPS = 500
MAX_LISTED = 20_000  # slides in each list
_SCRIPTS = ("elements", "marks", "gallery", "viewer", "main")


class Script(NamedTuple):
    text: str
    hash: str
    """By which the page's content security policy lets this script run, and no other."""


def write_report(dataset: Dataset, rows: Sequence[SlideRow]) -> Location:
    """Write DEST/report.html anew, from the rows and the previews of a fixed number of slides."""
    slides, ranking = usable_slides(rows), ranked_centres(rows)
    page = _template().render(
        name=dataset.root.name,
        manifest=dataset.manifest,
        written=datetime.now(UTC),
        verdicts=findings.verdicts(slides, ranking),
        counts=Counter(map(standing, rows)),
        flags=Counter(flag for row in rows for flag in row.flags),
        ranking=ranking,
        audit=Audit.read(dataset.root),
        catalogue=catalogue(dataset, rows),
        concerns=concerns(rows),
        decided=[row for row in rows if row.decision],
        slides=slides,
        **(_evidence(dataset, slides) if slides else {}),
    )
    report = dataset.root / "report.html"
    report.write(page.encode(errors="backslashreplace"))
    return report


def _evidence(dataset: Dataset, slides: Group) -> dict[str, Any]:
    centres = Grouping.of(slides, "centre")
    typical = sorted(typical_slides(centres.groups, PAIRS), key=lambda row: row.centre)
    return {
        "centres": centres,
        "labels": Grouping.of(slides, "label"),
        "pairs": embedded_pairs(dataset, typical),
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
        "oddest_first": oddest_first,
        "script": _script(),
        "why": why,
        "zip": zip,
        "FLAG_MEANINGS": FLAG_MEANINGS,
        "MASK_COLOURS": MASK_COLOURS,
        "MAX_GROUPS": MAX_GROUPS,
        "MAX_LISTED": MAX_LISTED,
        "MIN_PATIENTS": MIN_PATIENTS,
        "SHORT_LIST": SHORT_LIST,
        "STANDINGS": get_args(Standing),
    }
    environment.filters |= {"counted": _counted, "figure": _figure}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html")


def _script() -> Script:
    folder = files("stainops.report") / "templates" / "scripts"
    text = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    return Script(text, f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _figure(value: float | None, style: str = ".3f") -> str:
    return "–" if value is None else format(value, style)


_PICTURES = {
    "thumbnail": THUMBNAIL,
    "normalized": NORMALIZED,
    "overlay": OVERLAY,
    "tiles": EXAMPLE,
}


def catalogue(dataset: Dataset, rows: Sequence[SlideRow]) -> dict[str, Any]:
    distances = {}
    if usable := usable_slides(rows):
        ids = (row.slide_id for row in usable.rows)
        distances = dict(zip(ids, from_median(usable.lab.after).round(1).tolist(), strict=True))
    return {
        "pictures": _PICTURES,
        "meanings": FLAG_MEANINGS,
        "slides": [_entry(dataset, row, distances.get(row.slide_id)) for row in rows],
    }


def _entry(dataset: Dataset, row: SlideRow, distance: float | None) -> dict[str, Any]:
    has_pictures = row.has_output or row.status == "rejected"
    entry = {
        "id": row.slide_id,
        "formerIds": list(row.former_ids),
        "centre": row.centre,
        "label": row.label,
        "standing": standing(row),
        "why": why(row),
        "flags": row.flags,
        "amounts": {flag: how_much(flag, row.amounts[flag]) for flag in row.flags if flag in row.amounts},
        "decision": row.decision,
        "note": row.note,
        "decided": row.decided,
        "copyOf": row.duplicate_of,
        "glass": row.same_glass_as,
        "outlined": row.outlines and True,
        "distance": distance,
        "size": row.width and [row.width, row.height],
        "mpp": row.mpp and round(row.mpp, 3),
        "folder": dataset.ledger.slide(row.key).key_under(dataset.root) if has_pictures else None,
    }
    return {name: value for name, value in entry.items() if value not in (None, [], {})}
