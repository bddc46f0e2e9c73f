"""report.html: one static page that says whether a dataset came out well, and shows each of its slides."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, get_args

import jinja2

from stainops.report import charts, examples, findings
from stainops.report.audit import Audit
from stainops.report.catalogue import catalogue
from stainops.report.centres import ranked_centres
from stainops.report.concerns import Standing, concerns, standing, why
from stainops.report.groups import Group, Grouping, usable_slides
from stainops.report.prediction import MIN_PATIENTS
from stainops.report.thumbnails import embedded_pairs
from stainops.slides.flags import FLAG_MEANINGS
from stainops.storage import Location
from stainops.store.dataset import Dataset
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
    typical = sorted(examples.typical(centres.groups, PAIRS), key=lambda row: row.centre)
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
        "examples": examples,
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
