"""report.html: one static page that says whether a dataset came out well, and shows each of its slides.

`write_report` renders templates/page.html. The page embeds its styles, its script and a few pictures, so
that its summary needs no other file. It also embeds the catalogue, a JSON list of all slides, from which
the script builds the gallery. The catalogue is made from the rows alone, and names no patient.
"""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any, get_args

import jinja2
from PIL import Image

from stainops.errors import StorageError
from stainops.formats.slide import encode_image
from stainops.report import charts, findings, statistics
from stainops.report.audit import read_audits
from stainops.report.method import read_method
from stainops.report.probes import MIN_PATIENTS
from stainops.report.statistics import BeforeAfter, Group, Grouping, shown_status, why_unusable
from stainops.slides.verdict import FLAG_MEANINGS, describe_amount
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.ledger import EXAMPLE, NORMALIZED, OVERLAY, THUMBNAIL
from stainops.store.previews import MASK_COLOURS, typical_crop
from stainops.store.tables import SlideRow
from stainops.tiles.confounding import dataset_confounding

# Pillow raises the last two for some damaged files.
PICTURE_ERRORS = (StorageError, OSError, SyntaxError, ValueError)

_EXAMPLE_SLIDES = 6
_SHORT_LIST = 20  # the most rows that a reader takes in at a glance
_MAX_GROUPS = 500
_MAX_LISTED = 20_000  # slides in each list
_SCRIPTS = ("elements", "marks", "gallery", "viewer", "main")
_PICTURES = {"thumbnail": THUMBNAIL, "normalized": NORMALIZED, "overlay": OVERLAY, "tiles": EXAMPLE}


def write_report(dataset: Dataset, rows: Sequence[SlideRow]) -> Location:
    """Write DEST/report.html, and return its location. It reads the previews of only a few slides."""
    slides, ranking = statistics.usable_slides(rows), statistics.ranked_centres(rows)
    held = findings.held_centres(rows, dataset.root.url)
    page = _template().render(
        name=dataset.root.name,
        manifest=dataset.manifest,
        written=datetime.now(UTC),
        held=held,
        verdicts=findings.verdicts(slides, ranking, held)
        + findings.about_confounding(dataset_confounding(dataset.root, rows)),
        counts=Counter(map(shown_status, rows)),
        flags=Counter(flag for row in rows for flag in row.flags),
        flagged=sum(row.usable and bool(row.flags) for row in rows),
        ranking=ranking,
        audits=read_audits(dataset.root),
        catalogue=_catalogue(dataset, rows, slides),
        problem_lists=statistics.problem_lists(rows),
        decided=[row for row in rows if row.decision],
        noted=[row for row in rows if row.note and not row.decision],
        slides=slides,
        method=read_method(dataset, rows),
        **(_usable_context(dataset, slides) if slides else {}),
    )
    report = dataset.root / "report.html"
    report.write(page.encode(errors="backslashreplace"))
    return report


def preview_pair(dataset: Dataset, row: SlideRow) -> BeforeAfter[Image.Image] | None:
    """Return a typical tile from a slide's stored preview, or None if the preview is missing or damaged."""
    with suppress(*PICTURE_ERRORS):
        return BeforeAfter(*typical_crop(dataset.ledger.slide(row.key)))
    return None


def _usable_context(dataset: Dataset, slides: Group) -> dict[str, Any]:
    """Return the template's variables that exist only if some slide is usable."""
    centres = Grouping.of(slides, "centre")
    typical = statistics.typical_slides(centres.groups, _EXAMPLE_SLIDES, skip_rescans=True)
    typical.sort(key=lambda row: row.centre)
    pairs = dataset.root.each(lambda row: preview_pair(dataset, row), typical)
    return {
        "centres": centres,
        "labels": Grouping.of(slides, "label"),
        "pairs": list(zip(typical, pairs, strict=True)),
    }


def _catalogue(dataset: Dataset, rows: Sequence[SlideRow], usable: Group | None) -> dict[str, Any]:
    """Return all that the page's script knows of the slides, to be embedded as JSON."""
    distances = {}
    if usable:
        from_median = statistics.distances_from_median(usable.lab.after).round(1).tolist()
        distances = dict(zip((row.slide_id for row in usable.rows), from_median, strict=True))
    return {
        "written": datetime.now(UTC).isoformat(),
        "pictures": _PICTURES,
        "meanings": FLAG_MEANINGS,
        "slides": [_catalogue_entry(dataset, row, distances.get(row.slide_id)) for row in rows],
    }


def _catalogue_entry(dataset: Dataset, row: SlideRow, distance: float | None) -> dict[str, Any]:
    has_pictures = row.has_output or row.status == "rejected"
    entry = {
        "id": row.slide_id,
        "formerIds": list(row.former_ids),
        "centre": row.centre,
        "label": row.label,
        "status": shown_status(row),
        "why": why_unusable(row),
        "flags": row.flags,
        "amounts": {
            flag: describe_amount(flag, row.amounts[flag]) for flag in row.flags if flag in row.amounts
        },
        "decision": row.decision,
        "note": row.note,
        "decided": row.decided,
        "keepFails": findings.why_keeping_fails(row),
        "copyOf": row.duplicate_of,
        "rescanOf": row.same_glass_as,
        "masksEdited": row.outlines and True,
        "distance": distance,
        "size": row.width and [row.width, row.height],
        "mpp": row.mpp and round(row.mpp, 3),
        "folder": dataset.ledger.slide(row.key).path_under(dataset.root) if has_pictures else None,
    }
    # Empty fields are left out to keep the page small.
    return {name: value for name, value in entry.items() if value not in (None, [], {})}


@cache
def _template() -> jinja2.Template:
    folder = files("stainops.report") / "templates" / "scripts"
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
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
        "oddest_first": statistics.oddest_first,
        "script": script,
        # The page's content security policy lets only the script with this hash run.
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "why_unusable": why_unusable,
        "zip": zip,
        "FLAG_MEANINGS": FLAG_MEANINGS,
        "MASK_COLOURS": MASK_COLOURS,
        "MAX_GROUPS": _MAX_GROUPS,
        "MAX_LISTED": _MAX_LISTED,
        "MIN_PATIENTS": MIN_PATIENTS,
        "SHORT_LIST": _SHORT_LIST,
        "STATUSES": get_args(statistics.Status),
    }
    environment.filters |= {
        "plural": _plural,
        "figure": _figure,
        "name_parts": _name_parts,
        "data_url": _data_url,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html")


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _figure(value: float | None, style: str = ".3f") -> str:
    return "–" if value is None else format(value, style)


def _name_parts(name: str) -> list[str]:
    """Split a name where a line may end: after a slash, an underscore or a dot."""
    return re.split(r"(?<=[/_.])", name)


def _data_url(image: Image.Image) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(encode_image(image, 'JPEG', quality=85)).decode()}"
