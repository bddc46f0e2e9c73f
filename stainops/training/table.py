"""tiles.parquet: its columns, and writing and reading it in bounded memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stainops.errors import SetupError
from stainops.storage import Location
from stainops.storage.parquet import open_parquet

NAME = "tiles.parquet"
LEDGER = "ledger/tiles"  # what is kept from one index to the next
SCHEMA = pa.schema(
    {
        "slide_id": pa.string(),
        "patient": pa.string(),
        "centre": pa.string(),
        "split": pa.string(),
        "x": pa.int32(),
        "y": pa.int32(),
        "span": pa.int32(),
        "size": pa.int32(),
        "mpp": pa.float64(),
        "downsample": pa.float64(),
        "tissue": pa.float32(),
        "pen": pa.float32(),
        "artefacts": pa.float32(),
        "sharpness": pa.float32(),
        "label": pa.string(),
        "label_share": pa.float32(),
        "slide_label": pa.string(),
        "home_centre": pa.string(),
        "stamp": pa.string(),
    }
)

_BATCH_ROWS = 1 << 17


def with_constants(tiles: pa.Table, constants: Mapping[str, Any]) -> Iterator[pa.Table]:
    """Whole rows, from the columns that differ between a slide's tiles and the values that do not."""
    for start in range(0, len(tiles), _BATCH_ROWS):
        part = tiles.slice(start, _BATCH_ROWS)
        columns = [
            pa.repeat(pa.scalar(constants[field.name], field.type), len(part))
            if field.name in constants
            else part[field.name]
            for field in SCHEMA
        ]
        yield pa.table(columns, schema=SCHEMA)


def write_index(path: Path, parts: Iterable[pa.Table]) -> None:
    with pq.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
        waiting, rows = [], 0
        for part in parts:  # a row group for each of many small slides would swell the footer
            waiting.append(part)
            rows += len(part)
            if rows >= _BATCH_ROWS:
                writer.write_table(pa.concat_tables(waiting))
                waiting, rows = [], 0
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def read_index(tiles: Any, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Batches of an index that is a file, an Arrow table or a data frame."""
    schema = pa.schema([SCHEMA.field(name) for name in columns])
    if isinstance(tiles, str | os.PathLike):
        tiles = Location.parse(tiles, "dest")
    with _as_index(tiles if isinstance(tiles, Location) else "the table given"):
        if isinstance(tiles, Location):
            if (content := tiles.read_if_present()) is None:
                raise SetupError(f"there is no {tiles}; `stainops tiles` writes it")
            batches = open_parquet(content).iter_batches(_BATCH_ROWS, columns=columns)
        else:
            batches = pa.table(tiles).to_batches(_BATCH_ROWS)
        for batch in batches:
            if missing := [name for name in columns if name not in batch.schema.names]:
                raise ValueError(f"it lacks the columns {', '.join(missing)}")
            yield pa.table(batch).select(columns).cast(schema)


@contextmanager
def _as_index(name: object) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise SetupError(f"{name} is not a tile index ({error}); `stainops tiles` writes one") from None
