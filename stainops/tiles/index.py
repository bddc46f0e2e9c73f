"""The tile index as a Parquet file: its path, its columns, and how it is written and read in bounded memory.

An index can outlive the slides that it describes. Each row therefore carries its slide's key and a `stamp`, a
hash of the slide's facts, and `CurrentSlides` checks both against the dataset as it is now.
"""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stainops.digests import digest
from stainops.errors import SetupError, outdated_index_error
from stainops.models import Frozen
from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.store import upgrades
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.store.tables import SlideRow
from stainops.tiles.grid import TilePositions
from stainops.tiles.options import Limits, TileOptions, validate_name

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
        "reserved": pa.bool_(),
        "patch": pa.string(),
        "key": pa.string(),
        "source_key": pa.string(),
        "stamp": pa.string(),
    }
)
IDENTITY_COLUMNS = ("slide_id", "key", "centre", "target", "stamp")
"""The columns that are needed to find a row's slide and to check that it has not changed."""
SPLIT_COLUMNS = ("split", "usual_split", "home_centre", "fold", "reserved")

_METADATA_KEY = b"stainops"
_BATCH_ROWS = 1 << 17


class Provenance(Frozen):
    """The record of how an index was made. It is stored as JSON in the file's metadata, under "stainops"."""

    options: TileOptions
    """The options in effect, including the chosen scale and those remembered from earlier indexes."""
    seed: int
    """The seed from which the splits were drawn."""
    software: str
    made: str
    """The time at which the index was made, in ISO 8601."""


def index_file(root: Location, name: str | None = None) -> Location:
    """Return the location of a dataset's default index, or of the frozen index called `name`."""
    try:
        return root / ("tiles.parquet" if name is None else f"tiles/{validate_name(name)}.parquet")
    except ValueError as error:
        raise SetupError(f"name: {error}") from None


def index_files(root: Location) -> list[Location]:
    """Return the locations of all indexes that a dataset has, the default one first."""
    entries = [index_file(root).entry(), *sorted((root / "tiles").entries(), key=lambda e: e.location.path)]
    return [entry.location for entry in entries if entry and entry.location.name.endswith(".parquet")]


def write_index(
    path: Path, parts: Iterable[pa.Table], provenance: Provenance | None, schema: pa.Schema
) -> None:
    """Write the rows of `parts` to a local Parquet file, with `provenance` in its metadata."""
    schema = schema.with_metadata({_METADATA_KEY: provenance.model_dump_json()} if provenance else {})
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        pending, rows = [], 0
        # Parts are merged, because a row group for each of many small slides would bloat the footer.
        for part in parts:
            pending.append(part)
            rows += len(part)
            if rows >= _BATCH_ROWS:
                writer.write_table(pa.concat_tables(pending))
                pending, rows = [], 0
        if rows:
            writer.write_table(pa.concat_tables(pending))


class IndexReader:
    """A reader of a tile index, which may be given as a path, a `Location`, an Arrow table or a data frame.

    Attributes:
        name: What to call the index in a message.
        schema: The standard columns, followed by any others that the index has.
        provenance: How the index was made, or None if it does not say.
    """

    def __init__(self, tiles: Any) -> None:
        tiles = Location.parse(tiles, "dest") if isinstance(tiles, str | os.PathLike) else tiles
        self.name = str(tiles) if isinstance(tiles, Location) else "the table given"
        with self._translate_errors():
            if not isinstance(tiles, Location):
                self._rows, metadata = pa.table(tiles), None
            elif (content := tiles.read_if_present()) is None:
                raise SetupError(f"there is no {tiles}; `stainops tiles` writes it")
            else:
                self._rows = open_parquet(content)
                metadata = self._rows.schema_arrow.metadata
            self.schema = schema_with(self._rows.schema.names)
            text = (metadata or {}).get(_METADATA_KEY)
            self.provenance = Provenance.model_validate_json(text) if text else None

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the index in batches of these columns. A column that an older index lacks is null."""
        schema = pa.schema([self.schema.field(name) for name in columns])
        with self._translate_errors():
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
        """Return the distinct combinations of values in these columns, in order of first appearance."""
        found: dict[tuple[Any, ...], dict[str, Any]] = {}
        for batch in self.batches(columns):
            rows = batch.group_by(columns, use_threads=False).aggregate([]).to_pylist()
            found |= {tuple(row.values()): row for row in rows}
        return list(found.values())

    def positions(self) -> Iterator[tuple[str, TilePositions]]:
        """Yield the ID that each slide has in this index, and the positions of its tiles."""

        def runs() -> Iterator[pa.Table]:  # The rows of one slide may lie in several batches.
            for batch in self.batches(["slide_id", "x", "y", "span", "size"]):
                ends = pc.run_end_encode(batch["slide_id"].combine_chunks()).run_ends.to_pylist()
                yield from (batch[start:end] for start, end in pairwise([0, *ends]))

        for slide_id, parts in groupby(runs(), lambda run: run["slide_id"][0].as_py()):
            tiles = pa.concat_tables(parts)
            yield (
                slide_id,
                TilePositions.from_table(tiles, tiles["span"][0].as_py(), tiles["size"][0].as_py()),
            )

    def is_of_patches(self) -> bool:
        return any(batch["patch"].null_count < len(batch) for batch in islice(self.batches(["patch"]), 1))

    def held_out_centres(self) -> tuple[str, ...]:
        """Return the centres that were given as --hold-out when the index was made."""
        if self.provenance:
            return self.provenance.options.hold_out
        is_file = not isinstance(self._rows, pa.Table)
        centre = upgrades.held_out_centre(self.distinct(["centre", "split"])) if is_file else None
        return (centre,) if centre else ()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn any failure to parse the index into a SetupError that names it."""
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise SetupError(
                f"{self.name} is not a tile index ({error}); `stainops tiles` writes one"
            ) from None


class CurrentSlides:
    """The finished slides of a dataset as they are now, against which the rows of an index are checked."""

    def __init__(self, dataset: Dataset) -> None:
        rows = [row for row in current_rows(dataset) if row.has_output]
        self._by_key = {row.key: row for row in rows}
        self._by_name = {row.slide_id: row for row in rows}
        self._by_source = {key: row for row in rows for key in row.rescanned}
        self._by_source |= {row.source_key: row for row in rows}

    def scales(self) -> set[float]:
        """Return the known scales of the usable slides, in µm per pixel."""
        return {row.mpp for row in self._by_key.values() if row.usable and row.mpp}

    def with_source(self, source_key: str | None) -> SlideRow | None:
        """Return the slide that was made from this file, or from a rescan that has replaced it."""
        return self._by_source.get(source_key or "")

    def find(self, indexed: Mapping[str, Any]) -> SlideRow | None:
        """Return the slide with the key of an index's row, or else with its name, without any check."""
        return self._by_key.get(upgrades.indexed_key(indexed)) or self._by_name.get(indexed["slide_id"])

    def usable_ids(self) -> set[str]:
        return {slide_id for slide_id, row in self._by_name.items() if row.usable}

    def keys_for_test(self) -> list[str]:
        """Return the keys of the slides that the cohort table reserves for the test."""
        return [key for key, row in self._by_key.items() if row.split == "test"]

    def slide(self, indexed: Mapping[str, Any]) -> SlideRow | None:
        """Return the current row of the slide that an index refers to, or None if that slide is now held.

        `indexed` has the index's values of `IDENTITY_COLUMNS`. The slide is found even if it was renamed.

        Raises:
            SetupError: The slide is gone, or has changed so that its indexed tiles are wrong. A frozen
                index has no stamps, so for it only new pixels count as a change.
        """
        name, key = indexed["slide_id"], upgrades.indexed_key(indexed)
        row = self.find(indexed)
        if row and not row.usable:
            return None
        if row is None:
            raise outdated_index_error(name, "is no longer finished")
        if row.key != key and indexed["key"]:
            raise outdated_index_error(name, "has been replaced")
        if indexed["stamp"] not in (None, stamp(_undo_harmless_changes(row, indexed), indexed["target"])):
            raise outdated_index_error(name, "has been replaced or relabelled")
        return row


def reserved_marker(index: IndexReader, current: CurrentSlides) -> Callable[[pa.Table], pa.Table]:
    """Return a function that fills in the column `reserved` where an index lacks it, as older ones do."""
    centres, test_keys = (
        pa.array(v, pa.string()) for v in (index.held_out_centres(), current.keys_for_test())
    )

    def mark(tiles: pa.Table) -> pa.Table:
        if not tiles["reserved"].null_count:
            return tiles
        is_held_out = pc.or_(pc.is_in(tiles["centre"], centres), pc.is_in(tiles["home_centre"], centres))
        was_test = pc.equal(tiles["usual_split"], "test").fill_null(False)
        implied = pc.or_(is_held_out, pc.and_(was_test, pc.is_in(tiles["key"], test_keys)))
        reserved = pc.coalesce(tiles["reserved"], implied)
        split = pc.if_else(pc.and_(reserved, pc.not_equal(tiles["split"], "test")), None, tiles["split"])
        return (
            tiles.drop_columns(["reserved", "split"])
            .append_column("reserved", reserved)
            .append_column("split", split)
        )

    return mark


def stamp(slide: SlideRow, target: str | None = None) -> str:
    """Return a hash of all that a slide's rows depend on: pixels, scale, centre, patient, label and split.

    `target` is the index's target, whose cells in the cohort table are hashed too.
    """
    facts = slide.fitted_version, slide.mpp, slide.centre, slide.patient, slide.label
    cells = [slide.columns.get(name) for name in (target, *target.split(","))] if target else []
    # Empty values are left out, so that a fact which a new release adds does not outdate old indexes.
    return digest((*facts, *filter(None, [slide.split, *cells, slide.patch_facts])), "sha256")[:16]


def schema_with(extra_columns: Iterable[str]) -> pa.Schema:
    """Return the index's schema followed by extra text columns, such as those of a table of patches."""
    return pa.schema([*SCHEMA, *((name, pa.string()) for name in extra_columns if name not in SCHEMA.names)])


def limit_conditions(limits: Limits) -> dict[str, pc.Expression]:
    """Return an Arrow filter for each limit that can exclude a tile, by the limit's name.

    A limit that excludes nothing, such as a maximum of 1, is left out, and so lets a null score through.
    """
    conditions = {}
    for score in SCORES:
        if least := getattr(limits, f"min_{score}", 0):
            conditions[f"min_{score}"] = pc.field(score) >= np.float32(least)
        if (most := getattr(limits, f"max_{score}", 1)) < 1:
            conditions[f"max_{score}"] = pc.field(score) <= np.float32(most)
    return conditions


def limits_filter(limits: Limits) -> pc.Expression:
    """Return an Arrow filter for the rows whose scores are within `limits`."""
    return reduce(operator.and_, limit_conditions(limits).values(), pc.scalar(True))


def fill_columns(tiles: pa.Table, constants: Mapping[str, Any], schema: pa.Schema) -> Iterator[pa.Table]:
    """Yield a slide's tiles in batches that have every column of `schema`.

    A column that `tiles` lacks is filled with its value in `constants`, or with null.
    """
    for start in range(0, len(tiles), _BATCH_ROWS):
        part = tiles.slice(start, _BATCH_ROWS)
        columns = [
            part[field.name]
            if field.name in part.column_names
            else pa.repeat(pa.scalar(constants.get(field.name), field.type), len(part))
            for field in schema
        ]
        yield pa.table(columns, schema=schema)


def _undo_harmless_changes(row: SlideRow, indexed: Mapping[str, Any]) -> SlideRow:
    """Return a slide's row without the changes since indexing that must not invalidate its stamp."""
    if row.slide_id != indexed["slide_id"]:  # Renaming a folder also renames the centre.
        row = row.replace(centre=indexed["centre"])
    return row.replace(split=upgrades.stamped_split(row.split, indexed))
