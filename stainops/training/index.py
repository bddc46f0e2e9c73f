"""`stainops tiles`: cut every finished slide into tiles, and score, label and split them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from stainops.archive import annotations
from stainops.errors import DamagedError, MissingError, RejectedError, SetupError, UnreadableError
from stainops.stains.density import Floats
from stainops.storage import Entry, Location, staged
from stainops.store.dataset import Dataset
from stainops.store.lease import Lease
from stainops.store.shares import read_shares
from stainops.store.tables import SlideRow
from stainops.training import labels, table
from stainops.training.focus import tile_sharpness
from stainops.training.grid import Grid, Integers
from stainops.training.options import TileOptions
from stainops.training.pixels import SlidePixels
from stainops.training.roster import Member, Roster, some
from stainops.training.splits import held_out
from stainops.training.stamps import current_rows, stamp

_SLIDES_AT_ONCE = 4
_MIXED_SCALES = 1.25
_DECIMALS = 3  # of a score: more would only make the file larger


@dataclass
class Indexed:
    """What went into an index."""

    file: Location
    tiles: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)
    """By split and label."""
    slides: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """Why each slide that could not be indexed is left out."""
    notices: list[str] = field(default_factory=list)


def write_tiles(
    dest: str | os.PathLike[str], *, progress: Callable[[int, int], None] | None = None, **values: Any
) -> Indexed:
    """Write DEST/tiles.parquet. `values` are the fields of `TileOptions`."""
    options, dataset = TileOptions.checked(**values), Dataset.open(dest)
    rows = current_rows(dataset)
    if not any(row.has_output for row in rows):
        raise SetupError(f"{dataset.root} has no finished slide; see `stainops status`")
    result = Indexed(dataset.root / table.NAME)
    files, drawn = _survey_annotations(rows, options, result.notices)
    # A lease of its own, so that a run that takes all night does not hold up the index.
    ledger = dataset.root / table.LEDGER
    with Lease(ledger) as lease, staged(result.file) as path:
        roster = Roster.read(ledger / "splits.json")
        members = roster.enrol(rows, drawn, options, result.notices)
        table.write_index(path, _parts(dataset, members, files, options, result, progress))
        lease.check()
        # After all that can fail, and before anyone can train on these splits.
        (ledger / "splits.json").write(roster.model_dump_json().encode())

    scales = [row.mpp for row in rows if row.mpp]
    if not options.mpp and scales and max(scales) > _MIXED_SCALES * min(scales):
        result.notices.append(
            f"the slides range from {min(scales):.3g} to {max(scales):.3g} µm a pixel; "
            "give --mpp for tiles of one scale"
        )
    return result


def _survey_annotations(
    rows: Sequence[SlideRow], options: TileOptions, notices: list[str]
) -> tuple[dict[str, Entry], dict[str, frozenset[str]]]:
    """Each slide's file and classes. All are read now, so that a bad one stops the work before it starts."""
    if options.annotations is None:
        return {}, {}
    files, strays = annotations.find_files(Location.parse(options.annotations), [r.slide_id for r in rows])
    drawn, met, ignored = {}, set(), 0
    for slide_id, file in files.items():
        regions, others = annotations.read_annotations(file)
        met |= {region.label for region in regions if region.label}
        drawn[slide_id] = frozenset(r.label for r in labels.renamed(regions, options.rename) if r.label)
        ignored += others
    if unmet := sorted(options.rename.keys() - met):
        raise SetupError(
            f"--rename: no polygon is of class {some(unmet)}; there are {', '.join(sorted(met))}"
        )
    classes = frozenset(filter(None, [options.background])).union(*drawn.values())
    spellings = Counter(name.casefold() for name in classes)
    if alike := sorted(name for name in classes if spellings[name.casefold()] > 1):
        notices.append(f"the classes {some(alike)} differ only in case; if they are one, give --rename")
    if strays:
        notices.append(f"{len(strays)} annotation files ({some(strays)}) are named after no slide")
    if ignored:
        notices.append(f"{ignored} points, lines and detections among the annotations label nothing")
    return files, drawn


def _parts(
    dataset: Dataset,
    members: Sequence[Member],
    files: Mapping[str, Entry],
    options: TileOptions,
    result: Indexed,
    progress: Callable[[int, int], None] | None,
) -> Iterator[pa.Table]:
    def attempt(member: Member) -> Iterator[pa.Table] | str:
        try:
            return _slide_tiles(dataset, member, files.get(member.slide_id), options)
        except (DamagedError, MissingError, RejectedError, SetupError, UnreadableError) as error:
            return str(error)

    empty, unannotated = [], []
    with ThreadPoolExecutor(_SLIDES_AT_ONCE) as pool:
        for start in range(0, len(members), _SLIDES_AT_ONCE):
            batch = members[start : start + _SLIDES_AT_ONCE]
            for member, parts in zip(batch, pool.map(attempt, batch), strict=True):
                if isinstance(parts, str):
                    result.failures[member.slide_id] = parts
                    continue
                before = result.tiles.total()
                for part in parts:
                    part = held_out(part, options.hold_out) if options.hold_out else part
                    for count in part.group_by(["split", "label"]).aggregate([("x", "count")]).to_pylist():
                        result.tiles[count["split"], count["label"]] += count["x_count"]
                    yield part
                if result.tiles.total() == before:
                    empty.append(member.slide_id)
                    continue
                result.slides += 1
                if files and member.slide_id not in files and not _whole_slide_label(member, options):
                    unannotated.append(member.slide_id)
            if progress:
                progress(start + len(batch), len(members))

    if not result.slides:  # raised here, so that an earlier index stays
        causes = (f"{slide_id}: {reason}" for slide_id, reason in result.failures.items())
        raise SetupError(f"no slide gives a tile; {next(causes, 'lower --size, --mpp or --min-tissue')}")
    if empty:
        result.notices.append(f"{len(empty)} slides ({some(empty)}) have no whole tile with enough tissue")
    if unannotated:
        result.notices.append(
            f"{len(unannotated)} slides ({some(unannotated)}) have no annotation file, so their tiles have "
            "no label; if one is all background, give it that label in the cohort table"
        )


def _slide_tiles(
    dataset: Dataset, member: Member, file: Entry | None, options: TileOptions
) -> Iterator[pa.Table]:
    slide = SlidePixels(dataset, member.slide_id)
    record = slide.record
    if stamp(record) != member.stamp:
        raise SetupError("a run changed it meanwhile; index again")
    if not dataset.manifest.settings.outputs:
        record.unchanged_source()
    grid = Grid.of(slide.layout, record.mpp, options)
    shares = read_shares(dataset.ledger(record.key))

    # Blood, keratin and folds are kept out of the fit, but dropping their tiles would bias a model.
    section = shares.tissue + shares.artefacts - shares.ink
    tissue = _score(grid.means(section))
    rows, columns = chosen = np.nonzero(tissue >= np.float32(options.min_tissue))
    xs, ys = grid.xs[columns], grid.ys[rows]
    samples = options.focus_samples if len(xs) else 0
    tiles = {
        "x": xs,
        "y": ys,
        "tissue": tissue[chosen],
        "pen": _score(grid.means(shares.ink)[chosen]),
        "artefacts": _score(grid.means(shares.artefacts)[chosen]),
        "sharpness": _score(tile_sharpness(dataset, slide, section, grid, samples)[chosen]),
    }
    constants = member._asdict() | {
        "span": grid.span,
        "size": options.size,
        "mpp": record.mpp and record.mpp * grid.span / options.size,
        "downsample": record.downsample,
    }
    if file:
        tiles |= _polygon_labels(file, grid, xs, ys, record.downsample, options)
    else:
        constants |= {"label": _whole_slide_label(member, options), "label_share": None}
    arrays = {name: pa.array(values, from_pandas=True) for name, values in tiles.items()}  # NaN as null
    return table.with_constants(pa.table(arrays), constants)


def _whole_slide_label(member: Member, options: TileOptions) -> str | None:
    """Beside polygons, "tumour" on a whole slide says only that some tile is; "normal" holds for all."""
    return member.slide_label if not options.annotations or member.slide_label == options.background else None


def _polygon_labels(
    file: Entry, grid: Grid, xs: Integers, ys: Integers, downsample: float, options: TileOptions
) -> dict[str, Any]:
    regions = labels.renamed(annotations.read_annotations(file)[0], options.rename)
    frame = shapely.box(0, 0, grid.width * downsample, grid.height * downsample)
    if regions and not any(frame.intersects(region.shape) for region in regions):
        raise SetupError(
            f"all polygons of {file.location} lie outside it; they must be in its level-0 pixels"
        )
    names, codes, shares = labels.tile_labels(
        labels.areas_by_class(regions),
        xs * downsample,
        ys * downsample,
        grid.span * downsample,
        background=options.background,
        least=options.min_label,
    )
    return {"label": pa.array(names, pa.string()).take(codes), "label_share": _score(shares)}


def _score(values: Floats) -> Floats:
    return values.clip(0, 1).round(_DECIMALS)
