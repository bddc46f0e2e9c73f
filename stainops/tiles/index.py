"""A tile index as a file: where it lies, its columns, and writing and reading it in bounded memory.

Whether a slide is still what a tile index took it for.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stainops.digests import digest
from stainops.errors import SetupError, outdated_index
from stainops.models import Frozen
from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.store.tables import SlideRow
from stainops.tiles.options import Limits, TileOptions, checked_name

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
                if missing := sorted(absent - upgrades.NEWER_INDEX_COLUMNS):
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


STAMPED = ("slide_id", "key", "centre", "target", "stamp")  # the columns of an index that vouch for a slide


def stamp(slide: SlideRow, target: str | None = None) -> str:
    """Changes with whatever a slide's rows depend on: its pixels, scale, centre, patient, label and split."""
    facts = slide.fitted_version, slide.mpp, slide.centre, slide.patient, slide.label
    cells = [slide.columns.get(name) for name in (target, *target.split(","))] if target else []
    # Empty values are left out, so that a fact which a new release adds does not outdate old indexes.
    return digest((*facts, *filter(None, [slide.split, *cells, slide.patch_facts])), "sha256")[:16]


class CurrentSlides:
    """A dataset's slides as they are now."""

    def __init__(self, dataset: Dataset) -> None:
        rows = [row for row in current_rows(dataset) if row.has_output]
        self._by_key = {row.key: row for row in rows}
        self._by_name = {row.slide_id: row for row in rows}

    def usable_ids(self) -> set[str]:
        return {slide_id for slide_id, row in self._by_name.items() if row.usable}

    def slide(self, indexed: Mapping[str, Any]) -> SlideRow | None:
        """The slide that these `STAMPED` cells mean, under its present name; None if it is held.

        Raises if its tiles are no longer right. A frozen index has no stamps, so only new pixels outdate it.
        """
        name, key = indexed["slide_id"], upgrades.indexed_key(indexed)
        row = self._by_key.get(key) or self._by_name.get(name)
        if row and not row.usable:
            return None
        if row is None:
            raise outdated_index(name, "is no longer finished")
        if row.key != key and indexed["key"]:
            raise outdated_index(name, "has been replaced")
        if indexed["stamp"] not in (None, stamp(_as_indexed(row, indexed), indexed["target"])):
            raise outdated_index(name, "has been replaced or relabelled")
        return row


def _as_indexed(row: SlideRow, indexed: Mapping[str, Any]) -> SlideRow:
    """Without the changes that say nothing new of a slide."""
    if row.slide_id != indexed["slide_id"]:  # a renamed folder renames its centre
        row = row.replace(centre=indexed["centre"])
    return row.replace(split=upgrades.stamped_split(row.split, indexed))
