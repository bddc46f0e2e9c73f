"""slides.parquet and centres.parquet. Both follow from the slides' records and the last run's failures."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.store.records import Description, Record

Status = Literal["done", "rejected", "failed"]
Numbers = list[float] | None


class SlideRow(NamedTuple):
    slide_id: str
    centre: str
    patient: str | None
    label: str | None
    status: Status
    reason: str | None
    flags: list[str]
    has_output: bool
    """True if done, and also if the slide failed but an earlier version of it is still whole."""
    source: str
    source_version: str
    table_mpp: float | None
    from_table: list[str]
    format: str | None = None
    width: int | None = None
    height: int | None = None
    mpp: float | None = None
    nmi_before: float | None = None
    nmi_after: float | None = None
    haematoxylin: Numbers = None
    eosin: Numbers = None
    white: Numbers = None
    p99: Numbers = None
    lab_before: Numbers = None
    """The mean of L, a and b over tissue, then their SDs."""
    lab_after: Numbers = None

    @classmethod
    def of(cls, record: Record) -> "SlideRow":
        shared = record.model_dump(include=set(cls._fields) - {"flags", "width", "height"})
        row = cls(**shared, flags=list(record.flags), has_output=record.status == "done")
        if not (record.profile and record.before and record.after):
            return row
        haematoxylin, eosin = record.profile.matrix.T[:2].tolist()
        return row._replace(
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

    @property
    def description(self) -> Description:
        return Description(**{name: getattr(self, name) for name in Description.model_fields})


class CentreRow(NamedTuple):
    """NMI over the slides that are done. One slide has no SD."""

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
        return cls(centre, len(rows), *_spread(before), *_spread(after))


def by_centre(rows: Iterable[SlideRow]) -> list[CentreRow]:
    centres = defaultdict(list)
    for row in rows:
        if row.status == "done":
            centres[row.centre].append(row)
    return [CentreRow.of(centre, members) for centre, members in sorted(centres.items())]


def write_tables(root: Location, rows: Sequence[SlideRow]) -> None:
    write_parquet(root / "slides.parquet", _table(SlideRow, rows))
    write_parquet(root / "centres.parquet", _table(CentreRow, by_centre(rows)))


def read_slides(root: Location) -> list[SlideRow] | None:
    """None if there is no table, or it is no longer one that a run wrote."""
    try:
        table = open_parquet((root / "slides.parquet").read_if_present() or b"").read()
        return [SlideRow(**row) for batch in table.to_batches(4096) for row in batch.to_pylist()]
    except (pa.ArrowException, OSError, TypeError):
        return None


def write_parquet(location: Location, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    location.write(sink.getvalue().to_pybytes())


_ARROW_TYPES: dict[Any, pa.DataType] = {
    Status: pa.string(),
    str: pa.string(),
    str | None: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    int | None: pa.int64(),
    float: pa.float64(),
    float | None: pa.float64(),
    list[str]: pa.list_(pa.string()),
    Numbers: pa.list_(pa.float64()),
}


def _table(kind: type[SlideRow | CentreRow], rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    columns = enumerate(kind.__annotations__.items())
    return pa.table(
        {name: pa.array([row[i] for row in rows], _ARROW_TYPES[hint]) for i, (name, hint) in columns}
    )


def _spread(values: Sequence[Any]) -> tuple[float, float | None, float | None]:
    mean = statistics.fmean(values)
    sd = statistics.stdev(values) if len(values) > 1 else None
    return mean, sd, sd and sd / mean
