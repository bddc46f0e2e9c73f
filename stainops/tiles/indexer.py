"""The columns of an index that are the same for all of a slide's tiles: its facts, target, split and fold.

`stainops tiles`: cut every usable slide into tiles, and score, label and split them.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pyarrow as pa

from stainops.archive.cohort.description import from_tables
from stainops.archive.cohort.naming_rules import check_cohort
from stainops.archive.cohort.table import read_tables
from stainops.errors import DamagedError, MissingError, RejectedError, SetupError, UnreadableError, some
from stainops.notices import collect_notices, notify
from stainops.storage import Location, written_locally
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels, needs_source
from stainops.store.index import current_rows
from stainops.store.lease import Lease
from stainops.store.ledger import Ledger
from stainops.store.records import SOFTWARE, Record
from stainops.store.tables import SlideRow
from stainops.tiles.cutting import SlideCutter
from stainops.tiles.index import Provenance, index_file, stamp, with_constants, write_index
from stainops.tiles.labels import AnnotationFiles
from stainops.tiles.options import TileOptions
from stainops.tiles.patches import PatchCutter
from stainops.tiles.splits import SplitHistory, grouped, held_out
from stainops.tiles.targets import Target

SlideColumns = dict[str, Any]


def enrol(
    rows: Sequence[SlideRow],
    examples: Sequence[SlideRow],
    drawn: Mapping[str, set[str]],
    history: SplitHistory,
    options: TileOptions,
) -> tuple[list[SlideColumns], Target]:
    """The cells of each usable slide, and what is predicted.

    `examples` are slides as some of their patches describe them, and `drawn` has the classes of polygons.
    """
    recorded = {row.key: row for row in rows if row.has_output}
    replaced = history.follow(list(recorded.values()))
    slides = _described(rows, options.table, history)
    usable = [row for row in slides if row.usable]
    labelled = [*usable, *examples]
    target = Target.of(options.target, options.target_kind, labelled) if options.target else Target()
    check_cohort([row.replace(label=target.cells(row)["slide_label"]) for row in labelled])
    if target.kind != "class":
        notify(f"the target {target} is taken as a {target.kind}")

    strata, groups = target.strata(labelled), grouped(slides)
    labels = {row.key: strata.get(row.key, set()) | drawn.get(row.slide_id, set()) for row in usable}
    if moved := history.splits.assign(groups, labels, replaced):
        notify(
            f"{len(moved)} patients ({some(moved)}) have changed their split: to the table's or, where they "
            "prove to share an ID or a glass with others, to the first of train, val and test among them"
        )
    folds, placed = history.splits.fold(groups, labels, options), history.splits.slides
    _require_centres(options.hold_out, usable, placed)
    if unknown := [row.slide_id for row in usable if row.key not in placed]:
        notify(
            f"{len(unknown)} slides ({some(unknown)}) are in no split, because their patient is unknown; "
            "give --table, --patient-from REGEX or, if each is a patient of its own, --patient-from slide"
        )
    if options.folds and (aside := [r.slide_id for r in usable if r.key in placed and r.key not in folds]):
        notify(
            f"{len(aside)} slides ({some(aside)}) are in no fold: the table reserves them for the test, "
            "or their patient's home is a centre of another fold"
        )

    def cells(row: SlideRow) -> SlideColumns:
        split, home, _ = placed.get(row.key, (None, None, None))
        name = str(target) if options.target else None
        return {
            **row.model_dump(include={"slide_id", "key", "patient", "centre"}),
            **target.cells(row),
            "target": name,
            "split": split,
            "usual_split": split,
            "home_centre": home,
            "fold": folds.get(row.key),
            "stamp": None if options.name else stamp(recorded[row.key], name),
        }

    return [cells(row) for row in usable], target


def _described(rows: Sequence[SlideRow], tables: Sequence[str], history: SplitHistory) -> list[SlideRow]:
    known = {name: row.slide_id for row in rows for name in row.former_ids}
    known |= {row.slide_id: row.slide_id for row in rows}
    patients = {row.slide_id: history.described(row, {}).patient for row in rows}
    said = from_tables(read_tables(tables), known, patients)
    return [history.described(row, said.get(row.slide_id, {})) for row in rows if row.has_output]


def _require_centres(held_out: Sequence[str], rows: Sequence[SlideRow], placed: Mapping[str, Any]) -> None:
    centres = sorted({row.centre for row in rows})
    for centre in held_out:
        if centre not in centres or set(centres) <= set(held_out):
            raise SetupError(
                f"cannot hold out {centre!r}: the centres are {', '.join(centres)}, and one must stay"
            )
        if not any(row.key in placed for row in rows if row.centre == centre):
            raise SetupError(f"cannot hold out {centre!r}: none of its patients is known; see --patient-from")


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
    result = Indexed(index_file(dataset.root, options.name))
    # A lease of its own, so that a run that takes all night does not hold up the index.
    with (
        Lease(dataset.ledger.tiles) as lease,
        written_locally(result.file) as path,
        collect_notices() as result.notices,
    ):
        if options.name and result.file.entry():
            raise SetupError(
                f"the index {options.name!r} is frozen; choose another name, or delete {result.file}"
            )
        rows = _rows(dataset)
        history = _split_history(dataset.root, rows, options)
        drawings = AnnotationFiles([row.slide_id for row in rows], options)
        usable = [row for row in rows if row.usable]
        kind = PatchCutter if usable[0].patch_facts else SlideCutter
        cutter = kind(dataset, usable, options)
        slides, target = enrol(rows, cutter.examples, drawings.classes, history, options)
        provenance = Provenance(
            options=cutter.options.replace(
                splits=history.splits.proportions, patient_from=history.patient_from
            ),
            seed=history.splits.seed,
            software=SOFTWARE,
            made=datetime.now(UTC).isoformat(),
        )
        cuts = _cuts(dataset, slides, partial(cutter.cut, target=target), progress)
        parts = _parts(slides, cuts, drawings, cutter, result)
        write_index(path, parts, provenance, cutter.schema)
        lease.check()
        history.write(dataset.root)  # after all that can fail, and before anyone can train on these splits
    return result


def _rows(dataset: Dataset) -> list[SlideRow]:
    rows = current_rows(dataset)
    held = [row.slide_id for row in rows if row.has_output and not row.usable]
    if not any(row.usable for row in rows):
        what = "only slides that are held" if held else "no finished slide"
        raise SetupError(f"{dataset.root} has {what}; see `stainops status`")
    if held:
        notify(f"{len(held)} slides ({some(held)}) are held, and left out; see `stainops status`")
    if waiting := [row.slide_id for row in rows if row.usable and row.outlines != row.fitted_outlines]:
        notify(f"the edited masks of {len(waiting)} slides ({some(waiting)}) wait for `stainops run`")
    return rows


def _split_history(root: Location, rows: Sequence[SlideRow], options: TileOptions) -> SplitHistory:
    if (history := SplitHistory.read(root)) is None:
        history = SplitHistory.recovered(root, rows) if options.reshuffle is None else SplitHistory()
        if history.splits.slides:
            notify(f"{Ledger(root).splits} was lost; the splits are recovered from the index")
    earlier = history.splits.proportions
    history.adopt(options)
    if history.splits.slides and history.splits.proportions != earlier:
        notify("the new proportions place new patients only; --reshuffle SEED places all")
    return history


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
    drawings: AnnotationFiles,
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
        for part in with_constants(tiles, cells | geometry | {"label": label}, cutter.schema):
            part = held_out(part, options.hold_out) if options.hold_out else part
            for count in part.group_by(["split", "label"]).aggregate([("x", "count")]).to_pylist():
                result.tiles[count["split"], count["label"]] += count["x_count"]
            yield part

    if not result.slides:  # raised here, so that an earlier index stays
        causes = (f"{slide_id}: {reason}" for slide_id, reason in result.failures.items())
        advice = "lower --size, --mpp or --min-tissue, or loosen another limit"
        raise SetupError(f"no slide gives a tile; {next(causes, advice)}")
    if empty:
        notify(f"{len(empty)} slides ({some(empty)}) have no whole tile within the limits")
    if unannotated:
        notify(
            f"{len(unannotated)} slides ({some(unannotated)}) have no annotation file, so their tiles have "
            "no label; if one is all background, give it that label in the cohort table"
        )
