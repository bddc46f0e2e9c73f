"""report.html: one self-contained page that says whether a dataset came out well."""

from collections.abc import Sequence

import jinja2

from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.tables import SlideRow

_PAGE = """<!doctype html><meta charset="utf-8"><title>stainops report</title><table>
{% for row in rows %}<tr><td>{{ row.slide_id }}<td>{{ row.status }}<td>{{ row.reason or "" }}{% endfor %}
</table>"""


def write_report(dataset: Dataset, rows: Sequence[SlideRow]) -> Location:
    report = dataset.root / "report.html"
    report.write(jinja2.Template(_PAGE, autoescape=True).render(rows=rows).encode())
    return report
