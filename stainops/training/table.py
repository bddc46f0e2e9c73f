"""A tile index as a file: where it lies, its columns, and writing and reading it in bounded memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stainops.errors import SetupError
from stainops.models import Frozen
from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.training.options import Limits, TileOptions, checked_name

LEDGER = "ledger/tiles"  # what is kept from one index to the next
SCORES = ("tissue", "pen", "folds", "artefacts", "fat", "faint", "sharpness")
SCHEMA = pa.schema(
    {
        "slide_id": pa.string(),
        "patient": pa.string(),
        "centre": pa.string(),
        "split": pa.string(),
        "fold": pa.int32(),
        "x": pa.int32(),
        "y": pa.int32(),
        "span": pa.int32(),
        "size": pa.int32(),
        "mpp": pa.float64(),
        "downsample": pa.float64(),
        **dict.fromkeys(SCORES, pa.float32()),
        "label": pa.string(),
        "label_share": pa.float32(),
        "slide_label": pa.string(),
        "target": pa.string(),
        "value": pa.float64(),
        "event": pa.bool_(),
        "usual_split": pa.string(),
        "home_centre": pa.string(),
        "patch": pa.string(),
        "key": pa.string(),
        "stamp": pa.string(),
    }
)

_NOT_IN_FORMAT_1 = {"fold", "folds", "fat", "faint", "target", "value", "event",
                    "usual_split", "patch", "key"}  # fmt: skip
_PROVENANCE = b"stainops"
_BATCH_ROWS = 1 << 17


class Provenance(Frozen):
    """How an index was made: JSON in its file's metadata, under "stainops"."""

    options: TileOptions
    """As they applied: with the scale that was chosen, and what earlier indexes handed on."""
    seed: int
    """Of the splits."""
    software: str
    made: str


def schema_with(others: Iterable[str]) -> pa.Schema:
    """An index of patches ends with their table's other columns, as text."""
    return pa.schema([*SCHEMA, *((name, pa.string()) for name in others if name not in SCHEMA.names)])


def index_file(root: Location, name: str | None = None) -> Location:
    try:
        return root / ("tiles.parquet" if name is None else f"tiles/{checked_name(name)}.parquet")
    except ValueError as error:
        raise SetupError(f"name: {error}") from None


def index_files(root: Location) -> list[Location]:
    """Every index of a dataset, the unnamed one first."""
    entries = [index_file(root).entry(), *sorted((root / "tiles").entries(), key=lambda e: e.location.path)]
    return [entry.location for entry in entries if entry and entry.location.name.endswith(".parquet")]


def within(limits: Limits) -> pc.Expression:
    """Picks the rows whose scores keep to `limits`. One that excludes nothing passes unknown scores too."""
    wanted = pc.scalar(True)
    for score in SCORES:
        if least := getattr(limits, f"min_{score}", 0):
            wanted &= pc.field(score) >= np.float32(least)
        if (most := getattr(limits, f"max_{score}", 1)) < 1:
            wanted &= pc.field(score) <= np.float32(most)
    return wanted


def with_constants(tiles: pa.Table, constants: Mapping[str, Any], schema: pa.Schema) -> Iterator[pa.Table]:
    """Whole rows, from the columns that differ between a slide's tiles and the values that do not."""
    for start in range(0, len(tiles), _BATCH_ROWS):
        part = tiles.slice(start, _BATCH_ROWS)
        columns = [
            part[field.name]
            if field.name in part.column_names
            else pa.repeat(pa.scalar(constants.get(field.name), field.type), len(part))
            for field in schema
        ]
        yield pa.table(columns, schema=schema)


def write_index(
    path: Path, parts: Iterable[pa.Table], provenance: Provenance | None, schema: pa.Schema = SCHEMA
) -> None:
    schema = schema.with_metadata({_PROVENANCE: provenance.model_dump_json()} if provenance else {})
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        waiting, rows = [], 0
        for part in parts:  # a row group for each of many small slides would swell the footer
            waiting.append(part)
            rows += len(part)
            if rows >= _BATCH_ROWS:
                writer.write_table(pa.concat_tables(waiting))
                waiting, rows = [], 0
        if rows:
            writer.write_table(pa.concat_tables(waiting))


class IndexReader:
    """An index that is a file, an Arrow table or a data frame."""

    def __init__(self, tiles: Any) -> None:
        tiles = Location.parse(tiles, "dest") if isinstance(tiles, str | os.PathLike) else tiles
        self.name = str(tiles) if isinstance(tiles, Location) else "the table given"
        with self._parsing():
            if not isinstance(tiles, Location):
                self._rows, metadata = pa.table(tiles), None
            elif (content := tiles.read_if_present()) is None:
                raise SetupError(f"there is no {tiles}; `stainops tiles` writes it")
            else:
                self._rows = open_parquet(content)
                metadata = self._rows.schema_arrow.metadata
            self.schema = schema_with(self._rows.schema.names)
            text = (metadata or {}).get(_PROVENANCE)
            self.provenance = Provenance.model_validate_json(text) if text else None

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Columns that are newer than the index are null."""
        schema = pa.schema([self.schema.field(name) for name in columns])
        with self._parsing():
            if isinstance(self._rows, pa.Table):
                batches = self._rows.to_batches(_BATCH_ROWS)
            else:
                batches = self._rows.iter_batches(_BATCH_ROWS, columns=columns)
            for batch in batches:
                absent = set(columns).difference(batch.schema.names)
                if missing := sorted(absent - _NOT_IN_FORMAT_1):
                    raise ValueError(f"it lacks the columns {', '.join(missing)}")
                cells = {name: pa.nulls(len(batch)) if name in absent else batch[name] for name in columns}
                yield pa.table(cells).cast(schema)

    def distinct(self, columns: Sequence[str]) -> list[dict[str, Any]]:
        """The different rows that these columns hold, in the order in which they appear."""
        found: dict[tuple[Any, ...], dict[str, Any]] = {}
        for batch in self.batches(columns):
            rows = batch.group_by(columns, use_threads=False).aggregate([]).to_pylist()
            found |= {tuple(row.values()): row for row in rows}
        return list(found.values())

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise SetupError(
                f"{self.name} is not a tile index ({error}); `stainops tiles` writes one"
            ) from None
