"""The dataset's tables, slides.parquet and centres.parquet.

Both are derived from the slides' records, the list of failures and the statements, and can be rebuilt.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

import pyarrow as pa

from stainops.settings import Output
from stainops.storage import Location
from stainops.storage.parquet import open_parquet, parquet_bytes
from stainops.store import upgrades
from stainops.store.records import Description, Record, Result

Numbers = list[float] | None

_LEADING_COLUMNS = ("slide_id", "centre", "patient", "label", "status", "reason", "flags", "usable", "held")
_HEADINGS_KEY = b"stainops.columns"
"""The key of the Parquet metadata that maps each column copied from a cohort table to its heading there."""
_ARROW_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


class SlideRow(Description, Result):
    """A row of slides.parquet: a slide's facts, and a summary of its record or its failure."""

    has_output: bool = False
    """Whether the slide is done, or has failed while the outputs of an earlier version are still intact."""
    usable: bool = False
    """Whether the slide goes into training."""
    held: str | None = None
    """Why a slide that has output is kept out of training."""
    duplicate_of: str | None = None
    """The ID of an earlier slide whose source has the same content."""
    same_glass_as: str | None = None
    """The ID of the first scan of this physical slide, if it has several. The first scan names itself."""
    width: int | None = None
    height: int | None = None
    nmi_before: float | None = None
    nmi_after: float | None = None
    haematoxylin: Numbers = None
    eosin: Numbers = None
    white: Numbers = None
    p99: Numbers = None
    lab_before: Numbers = None
    """The means of L, a and b over tissue, followed by their standard deviations."""
    lab_after: Numbers = None

    @property
    def description(self) -> Description:
        return Description.part_of(self)

    @classmethod
    def of(cls, record: Record) -> "SlideRow":
        shared = dict(Result.part_of(record)) | dict(record.old_description or {})
        if not (record.profile and record.before and record.after):
            return cls(**shared)
        haematoxylin, eosin = record.profile.matrix.T[:2].tolist()
        return cls(
            **shared,
            has_output=True,
            usable=True,
            width=record.width,
            height=record.height,
            nmi_before=record.before.nmi,
            nmi_after=record.after.nmi,
            haematoxylin=haematoxylin,
            eosin=eosin,
            white=record.profile.white.tolist(),
            p99=record.profile.p99.tolist(),
            lab_before=[*record.before.lab_mean, *record.before.lab_sd],
            lab_after=[*record.after.lab_mean, *record.after.lab_sd],
        )


class CentreRow(NamedTuple):
    """A row of centres.parquet: the NMI of a centre's usable slides. One slide has no SD or CV."""

    centre: str
    slides: int
    nmi_before_mean: float
    nmi_before_sd: float | None
    nmi_before_cv: float | None
    nmi_after_mean: float
    nmi_after_sd: float | None
    nmi_after_cv: float | None

    @classmethod
    def of(cls, centre: str, rows: Sequence[SlideRow]) -> "CentreRow":
        before, after = [row.nmi_before for row in rows], [row.nmi_after for row in rows]
        return cls(centre, len(rows), *_mean_sd_cv(before), *_mean_sd_cv(after))


def by_centre(rows: Iterable[SlideRow]) -> list[CentreRow]:
    """Return a row for each centre that has usable slides, sorted by name."""
    centres = defaultdict(list)
    for row in rows:
        if row.usable:
            centres[row.centre].append(row)
    return [CentreRow.of(centre, members) for centre, members in sorted(centres.items())]


def write_tables(root: Location, rows: Sequence[SlideRow]) -> None:
    """Write slides.parquet and centres.parquet.

    A column from a cohort table gets the prefix "table_" if its heading is already the name of a column.
    """
    hints = {name: field.annotation for name, field in SlideRow.model_fields.items() if name != "columns"}
    slides = _table({name: hints[name] for name in _LEADING_COLUMNS} | hints, rows)
    headings = {}
    for heading in sorted({heading for row in rows for heading in row.columns}):
        name = heading
        while name in slides.column_names:
            name = f"table_{name}"
        headings[name] = heading
        slides = slides.append_column(name, pa.array([row.columns.get(heading) for row in rows], pa.string()))
    (root / "slides.parquet").write(
        parquet_bytes(slides.replace_schema_metadata({_HEADINGS_KEY: json.dumps(headings)}))
    )
    (root / "centres.parquet").write(parquet_bytes(_table(CentreRow.__annotations__, by_centre(rows))))


def read_slides(root: Location, outputs: Sequence[Output] = ()) -> list[SlideRow] | None:
    """Return the rows of slides.parquet, or None if it is missing, damaged or not as a run wrote it.

    Rows that do not list their own outputs get `outputs`, which should be the dataset's.
    """
    try:
        table = open_parquet((root / "slides.parquet").read_if_present() or b"").read()
        headings = json.loads((table.schema.metadata or {}).get(_HEADINGS_KEY, "{}"))
        batches = (batch.to_pylist(maps_as_pydicts="strict") for batch in table.to_batches(4096))
        return [_row(upgrades.row(cells, outputs), headings) for batch in batches for cells in batch]
    except (pa.ArrowException, OSError, ValueError, KeyError):
        return None


def _row(cells: dict[str, Any], headings: Mapping[str, str]) -> SlideRow:
    columns = {heading: cells[name] for name, heading in headings.items() if cells[name] is not None}
    return SlideRow.model_validate(cells | {"columns": columns})


def _table(hints: Mapping[str, Any], rows: Sequence[SlideRow | CentreRow]) -> pa.Table:
    """Return the rows as a table with a column for each name and type annotation in `hints`."""
    return pa.table(
        {
            name: pa.array([getattr(row, name) for row in rows], _arrow_type(hint))
            for name, hint in hints.items()
        }
    )


def _arrow_type(hint: Any) -> pa.DataType:
    """Return the Arrow type for a Python type annotation."""
    kind, inner = get_origin(hint), get_args(hint)
    if kind in (list, tuple):
        return pa.list_(_arrow_type(inner[0]))
    if kind is dict:
        return pa.map_(*map(_arrow_type, inner))
    if kind is Literal:
        return pa.string()
    return _arrow_type(inner[0]) if kind else _ARROW_TYPES[hint]  # `X | None`, or a plain type


def _mean_sd_cv(values: Sequence[Any]) -> tuple[float, float | None, float | None]:
    mean = statistics.fmean(values)
    sd = statistics.stdev(values) if len(values) > 1 else None
    return mean, sd, sd and sd / mean
