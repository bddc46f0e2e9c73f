"""`stainops tiles`: cut every usable slide into tiles, and score, label and split them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa

from stainops.errors import DamagedError, MissingError, RejectedError, SetupError, UnreadableError, some
from stainops.storage import Location, written_locally
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.store.lease import Lease
from stainops.store.records import SOFTWARE, Record
from stainops.store.tables import SlideRow
from stainops.training import table
from stainops.training.drawings import Drawings
from stainops.training.enrolment import SlideColumns, enrol
from stainops.training.options import TileOptions
from stainops.training.patch_cutter import PatchCutter
from stainops.training.reading import SlidePixels, needs_source
from stainops.training.roster import Roster
from stainops.training.slide_cutter import SlideCutter
from stainops.training.splits import held_out

_SLIDES_AT_ONCE = 4
_FAULTS_OF_A_SLIDE = (DamagedError, MissingError, RejectedError, SetupError, UnreadableError)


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
    """Write the tile index of the dataset at `dest`, a path or URL, as `stainops tiles` does.

    The keywords are that command's options. `progress` is called with the slides done and their total.
    The result has the `file`, the count of `tiles` by (split, label), the `failures` and the `notices`.

        stainops.write_tiles("demo", size=224, mpp=0.5, folds=5, name="paper")
    """
    options, dataset = TileOptions.checked(**values), Dataset.open(dest)
    result = Indexed(table.index_file(dataset.root, options.name))
    # A lease of its own, so that a run that takes all night does not hold up the index.
    with Lease(dataset.root / table.LEDGER) as lease, written_locally(result.file) as path:
        if options.name and result.file.entry():
            raise SetupError(
                f"the index {options.name!r} is frozen; choose another name, or delete {result.file}"
            )
        rows = _rows(dataset, result.notices)
        roster = _roster(dataset.root, rows, options, result.notices)
        drawings = Drawings([row.slide_id for row in rows], options, result.notices)
        usable = [row for row in rows if row.usable]
        kind = PatchCutter if usable[0].patch_facts else SlideCutter
        cutter = kind(dataset, usable, options, result.notices)
        slides, target = enrol(rows, cutter.examples, drawings.classes, roster, options, result.notices)
        provenance = table.Provenance(
            options=cutter.options.replace(
                splits=roster.splits.proportions, patient_from=roster.patient_from
            ),
            seed=roster.splits.seed,
            software=SOFTWARE,
            made=datetime.now(UTC).isoformat(),
        )
        cuts = _cuts(dataset, slides, partial(cutter.cut, target=target), progress)
        parts = _parts(slides, cuts, drawings, cutter, result)
        table.write_index(path, parts, provenance, cutter.schema)
        lease.check()
        roster.write(dataset.root)  # after all that can fail, and before anyone can train on these splits
    return result


def _rows(dataset: Dataset, notices: list[str]) -> list[SlideRow]:
    rows = current_rows(dataset)
    held = [row.slide_id for row in rows if row.has_output and not row.usable]
    if not any(row.usable for row in rows):
        what = "only slides that are held" if held else "no finished slide"
        raise SetupError(f"{dataset.root} has {what}; see `stainops status`")
    if held:
        notices.append(f"{len(held)} slides ({some(held)}) are held, and left out; see `stainops status`")
    if waiting := [row.slide_id for row in rows if row.usable and row.outlines != row.fitted_outlines]:
        notices.append(f"the edited masks of {len(waiting)} slides ({some(waiting)}) wait for `stainops run`")
    return rows


def _roster(root: Location, rows: Sequence[SlideRow], options: TileOptions, notices: list[str]) -> Roster:
    if (roster := Roster.read(root)) is None:
        roster = Roster.recovered(root, rows) if options.reshuffle is None else Roster()
        if roster.splits.slides:
            notices.append(f"{Roster.file(root)} was lost; the splits are recovered from the index")
    earlier = roster.splits.proportions
    roster.adopt(options)
    if roster.splits.slides and roster.splits.proportions != earlier:
        notices.append("the new proportions place new patients only; --reshuffle SEED places all")
    return roster


def _cuts(
    dataset: Dataset,
    slides: Sequence[SlideColumns],
    cut: Callable[[SlidePixels], tuple[pa.Table, int]],
    progress: Callable[[int, int], None] | None,
) -> Iterator[Callable[[], tuple[Record, pa.Table, int]]]:
    """For each slide, what gives its record, its tiles and their span, or raises. A few are cut ahead."""

    def tiles_of(cells: SlideColumns) -> tuple[Record, pa.Table, int]:
        slide = SlidePixels(dataset, cells["slide_id"], cells["key"])
        if needs_source("normalized", slide.record.outputs):
            slide.record.unchanged_source()
        return slide.record, *cut(slide)

    with ThreadPoolExecutor(_SLIDES_AT_ONCE) as pool:
        for start in range(0, len(slides), _SLIDES_AT_ONCE):
            batch = slides[start : start + _SLIDES_AT_ONCE]
            yield from [pool.submit(tiles_of, cells).result for cells in batch]
            if progress:
                progress(start + len(batch), len(slides))


def _parts(
    slides: Sequence[SlideColumns],
    cuts: Iterator[Callable[[], tuple[Record, pa.Table, int]]],
    drawings: Drawings,
    cutter: SlideCutter | PatchCutter,
    result: Indexed,
) -> Iterator[pa.Table]:
    options, empty, unannotated = cutter.options, [], []
    for cells, finished in zip(slides, cuts, strict=True):
        slide_id, label = cells["slide_id"], drawings.whole_slide_label(cells["slide_label"])
        try:
            record, tiles, span = finished()
            tiles = drawings.applied(tiles, span, record)  # in this thread: a parsed file can be large
        except _FAULTS_OF_A_SLIDE as error:
            result.failures[slide_id] = str(error)
            continue
        if not len(tiles):
            empty.append(slide_id)
            continue
        result.slides += 1
        if drawings.classes and slide_id not in drawings.classes and not label:
            unannotated.append(slide_id)
        mpp = record.mpp and record.mpp * span / options.size
        geometry = {"span": span, "size": options.size, "mpp": mpp, "downsample": record.downsample}
        for part in table.with_constants(tiles, cells | geometry | {"label": label}, cutter.schema):
            part = held_out(part, options.hold_out) if options.hold_out else part
            for count in part.group_by(["split", "label"]).aggregate([("x", "count")]).to_pylist():
                result.tiles[count["split"], count["label"]] += count["x_count"]
            yield part

    if not result.slides:  # raised here, so that an earlier index stays
        causes = (f"{slide_id}: {reason}" for slide_id, reason in result.failures.items())
        advice = "lower --size, --mpp or --min-tissue, or loosen another limit"
        raise SetupError(f"no slide gives a tile; {next(causes, advice)}")
    if empty:
        result.notices.append(f"{len(empty)} slides ({some(empty)}) have no whole tile within the limits")
    if unannotated:
        result.notices.append(
            f"{len(unannotated)} slides ({some(unannotated)}) have no annotation file, so their tiles have "
            "no label; if one is all background, give it that label in the cohort table"
        )
