"""Build a dataset's tile index, as `stainops tiles` does.

`write_tiles` works in two steps. First `assign_slides` gives each usable slide its target, split and fold.
Then a `Cutter` lists each slide's tiles, annotations label them, and the rows are streamed to the file.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from stainops.archive.cohort.naming_rules import check_cohort
from stainops.errors import (
    DamagedError,
    MissingError,
    RejectedError,
    SetupError,
    UnreadableError,
    counted,
)
from stainops.formats.slide import Box
from stainops.models import as_command_line
from stainops.notices import Counting, collect_notices, notify
from stainops.settings import Computing
from stainops.storage import Location, local_staging_path
from stainops.store.dataset import Dataset
from stainops.store.images.reading import TIFF_ADVICE, SlidePixels
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.ledger import Ledger
from stainops.store.records import SOFTWARE, Record
from stainops.store.tables import SlideRow
from stainops.tiles.bags.folders import update_bag_tables
from stainops.tiles.confounding import measure_confounding
from stainops.tiles.cutting import Cutter, SlideCutter
from stainops.tiles.erasure import erase_values
from stainops.tiles.focus import measure_focus
from stainops.tiles.index import (
    Provenance,
    fill_columns,
    index_file,
    index_files,
    limit_conditions,
    stamp,
    write_index,
)
from stainops.tiles.labels import AnnotationFiles
from stainops.tiles.memory import TileMemory
from stainops.tiles.options import WHOLE_SLIDE_OPTIONS, TileOptions, TilesCommand, Tiling
from stainops.tiles.patches import PatchCutter
from stainops.tiles.splits import Splits, group_slides, hold_out_centres
from stainops.tiles.summary import IndexSummary
from stainops.tiles.targets import Target

_SLIDES_AT_ONCE = 4
_SLIDE_ERRORS = (DamagedError, MissingError, RejectedError, SetupError, UnreadableError)

_SCALE_SLACK = 1.1  # One scanner's 20x may be a little more than twice as coarse as another's 40x.

SlideColumns = dict[str, Any]
"""The values of those columns of the index that are the same for all of a slide's tiles."""
_Cut = tuple[Record, pa.Table, int]
"""A slide's record, its tiles, and their side in level-0 pixels."""


class _TooCoarseError(Exception):
    """The signal that a slide is left out because its pixels would be enlarged too much."""


def write_tiles(
    dest: str | os.PathLike[str], *, progress: Counting | None = None, **values: Any
) -> IndexSummary:
    """Write a dataset's tile index: the position, scores, label and split of every tile.

    This is `stainops tiles`. Patients keep the splits that earlier indexes gave them, and the options that
    are left out keep their earlier values, unless `reset` is true.

    Args:
        dest: The dataset's path or URL.
        progress: A function that is called with the number of slides done and their total.
        **values: The command's options, with underscores, such as `size`, `mpp`, `min_tissue`,
            `annotations`, `target`, `folds`, `name` and `workers`. See docs/tiles.md and docs/splits.md.

    Returns:
        A summary with the index's `file`, the count of `tiles` by (split, label), the number of `slides`,
        the `failures` (a reason for each slide that could not be indexed), the `notices`, the `options` in
        force, what was `understood` of the tables, the `confounding`, and a `table()` by split and centre.

    Raises:
        SetupError: An option, table or annotation file is invalid, a frozen index of that `name`
            exists, or no slide gives a tile. Any earlier index is left as it was.

    Example:
        >>> summary = stainops.write_tiles("demo", size=224, stride=448, focus_samples=0, name="paper")
        >>> summary.file.name, summary.failures
        ('paper.parquet', {})
        >>> sorted({split for split, label in summary.tiles})
        ['test', 'train', 'val']
    """
    computing, dataset = Computing.part_of(TilesCommand.checked(**values)), Dataset.open(dest)
    given = TileOptions.checked(**{name: values[name] for name in values.keys() - Computing.model_fields})
    result = IndexSummary(index_file(dataset.root, given.name))
    # Indexing has a separate lease, so that it need not wait for a run that takes all night.
    with (
        Lease(dataset.ledger.tiles) as lease,
        local_staging_path(result.file) as path,
        collect_notices() as result.notices,
    ):
        if given.name and result.file.entry():
            raise SetupError(
                f"the index {given.name!r} is frozen; choose another name, or delete {result.file}"
            )
        index = Index(dataset)
        recorded = _load_slides(index)
        earlier = _load_memory(dataset.root, recorded, given)
        earlier.take_over_index(index)
        # An indexed dataset keeps its search, because another would move tiles across a limit on sharpness.
        if not given.focus_search and (given.reset or not (earlier.options or index_files(dataset.root))):
            given = given.replace(focus_search="quick")
        memory = earlier.model_copy(update={"splits": earlier.splits.model_copy(deep=True)})
        options = memory.apply_options(given)
        if memory.splits.slides and memory.splits.proportions != earlier.splits.proportions:
            notify("the new proportions place new patients only; --reshuffle SEED places all")
        headings, result.understood = memory.read_tables(options, index)
        rows = memory.with_facts(recorded, index.statements, index.forgotten)
        annotations = AnnotationFiles(rows, options)
        if not (usable := [row for row in rows if row.usable]):
            raise SetupError(f"all usable slides of {dataset.root} are listed under forgotten patients")
        cutter: Cutter = (PatchCutter if usable[0].patch_facts else SlideCutter)(dataset, usable, options)
        labelled = [*usable, *cutter.target_variants]
        target = Target.of(options, labelled)
        slides = assign_slides(rows, labelled, target, annotations.classes, memory.splits, options)
        if options.target or not annotations.classes:
            headings += [heading for row in usable for heading in row.columns]
            explanation = target.explain(labelled, list(dict.fromkeys(headings)))
            result.understood += [explanation] if options.target else []
        if options.target and target.kind == "class" and annotations.classes:
            notify(
                f"the tiles' labels come from --annotations, and not from --target {target}; "
                "give --annotations '' to predict the target"
            )
        result.confounding = measure_confounding(target, labelled)
        if result.confounding and result.confounding.is_confounded:
            notify(result.confounding.finding)
        # A stamp is checked against slides.parquet, so it is made without the cells of `--table`.
        stamps = {} if options.name else {row.key: row for row in recorded if row.usable}
        for cells in slides:
            cells["stamp"] = stamp(stamps[cells["key"]], cells["target"]) if stamps else None
        provenance = Provenance(
            options=cutter.options.replace(
                splits=memory.splits.proportions,
                patient_from=memory.patient_from,
                table=memory.tables,
                column=memory.statements.choices.columns,
                sheet=memory.statements.choices.sheets,
            ),
            seed=memory.splits.seed,
            software=SOFTWARE,
            made=datetime.now(UTC).isoformat(),
        )
        result.options = _options_in_force(provenance.options, is_of_patches=isinstance(cutter, PatchCutter))
        if isinstance(cutter, SlideCutter):
            measure_focus(
                dataset, [row.slide_id for row in usable], Tiling.part_of(options), computing, progress
            )
        cuts = _cut_in_threads(dataset, slides, cutter, target, progress)
        parts = _index_rows(cuts, annotations, cutter, result)
        write_index(path, parts, provenance, cutter.schema)
        lease.check()
        # A frozen index must not change the default index's options.
        if options.name and index_file(dataset.root).entry():
            memory = earlier.with_grouping_of(memory)
        if options.table and not options.reset:
            _erase_withdrawn(index, earlier.model_copy(update={"patient_from": memory.patient_from}), memory)
        # The splits are saved after all that can fail, and before the index appears for anyone to train on.
        memory.write(dataset.root)
    with collect_notices() as notices:
        surveys = update_bag_tables(dataset)
    result.notices += [*notices, *(survey.problem for survey in surveys if survey.problem)]
    return result


def assign_slides(
    rows: Sequence[SlideRow],
    labelled: Sequence[SlideRow],
    target: Target,
    drawn_classes: Mapping[str, set[str]],
    splits: Splits,
    options: TileOptions,
) -> list[SlideColumns]:
    """Give each usable slide its target, split and fold, and record new assignments in `splits`.

    Args:
        rows: All slides of the dataset, usable or not, with the facts for this index.
        labelled: The usable slides, and the cutter's `target_variants`.
        target: What the index is to predict.
        drawn_classes: The classes drawn on each slide, by slide ID. Splits are balanced on them too.
        splits: The splits of earlier indexes.
        options: The options of this index.

    Returns:
        The index's columns for each usable slide.
    """
    slides = [row for row in rows if row.has_output or row.split == "test"]
    usable = [row for row in slides if row.usable]
    check_cohort([row.replace(label=target.cells(row)["slide_label"]) for row in labelled])

    strata, groups = target.strata(labelled), group_slides(slides)
    labels = {
        row.source_key: strata.get(row.source_key, set()) | drawn_classes.get(row.slide_id, set())
        for row in usable
    }
    if moved := splits.assign(groups, labels):
        notify(
            f"{counted(moved, 'patients', '[has|have]')} changed split, either to follow the table or the "
            "archive's own split, or because an ID or a physical slide is shared with others (the first of "
            "train, val, test wins); a model trained earlier may have seen any that are now in test"
        )
    _check_hold_out(options.hold_out, usable, splits.slides)
    folds, placed = splits.assign_folds(groups, labels, options), splits.slides
    reserved = splits.reserved_slides(groups, options.hold_out)
    if unknown := [row.slide_id for row in usable if row.source_key not in placed]:
        notify(
            f"{counted(unknown, 'slides', '[is|are]')} in no split, because the patient is unknown; "
            "give --table, --patient-from REGEX or, if each is a patient of its own, --patient-from slide"
        )
    if options.folds and (
        no_fold := [r.slide_id for r in usable if r.source_key in placed and r.source_key not in folds]
    ):
        notify(
            f"{counted(no_fold, 'slides', '[is|are] in no fold: [it is|they are]')} reserved for the test, "
            "or the patient's home centre is in another fold"
        )

    def slide_columns(row: SlideRow) -> SlideColumns:
        split, home, _ = placed.get(row.source_key, (None, None, None))
        name = str(target) if options.target else None
        return {
            **row.model_dump(include={"slide_id", "key", "source_key", "patient", "centre"}),
            **target.cells(row),
            "target": name,
            "split": split,
            "usual_split": split,
            "home_centre": home,
            "fold": folds.get(row.source_key),
            "reserved": row.source_key in reserved,
        }

    return [slide_columns(row) for row in usable]


def _load_slides(index: Index) -> list[SlideRow]:
    """Return the rows of all the dataset's slides. Raise if none is usable, and give notice of held ones."""
    index.drop_deleted()
    dataset, rows = index.dataset, index.sorted_rows()
    held = [row.slide_id for row in rows if row.has_output and not row.usable]
    if not any(row.usable for row in rows):
        what = "only slides that are held" if held else "no finished slide"
        raise SetupError(f"{dataset.root} has {what}; see `stainops status`")
    if held:
        notify(f"{counted(held, 'slides', '[is|are]')} held, and left out; see `stainops status`")
    if unfinished := [row.slide_id for row in rows if not row.has_output]:
        notify(counted(unfinished, "slides", "[was|were] rejected or failed; see `stainops status`"))
    if waiting := [row.slide_id for row in rows if row.usable and row.outlines != row.fitted_outlines]:
        notify(f"the edited masks of {counted(waiting, 'slides')} apply after `stainops run`")
    return rows


def _load_memory(root: Location, rows: Sequence[SlideRow], given: TileOptions) -> TileMemory:
    """Return the dataset's memory, which is recovered from the indexes if it is lost."""
    if (memory := TileMemory.read(root, rows)) is None:
        memory = TileMemory.recover(root, rows) if given.reshuffle is None else TileMemory()
        if memory.splits.slides:
            notify(f"{Ledger(root).splits} was lost; the splits are recovered from the index")
    return memory


def _erase_withdrawn(index: Index, earlier: TileMemory, memory: TileMemory) -> None:
    """Erase from the existing indexes what this command's tables have withdrawn."""
    before, after = (
        m.with_facts(index.sorted_rows(), index.statements, index.forgotten) for m in (earlier, memory)
    )
    if changes := [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]]:
        erase_values(index_files(index.dataset.root), changes, keeps=lambda _: True)


def _options_in_force(options: TileOptions, *, is_of_patches: bool) -> str:
    """Return the tiles' geometry, the splits' proportions and all other options that are not at defaults."""
    shown = options.model_dump(include={"size", "mpp"}) | options.model_dump(exclude_defaults=True)
    shown["splits"] = ",".join(f"{100 * share:.3g}" for share in options.splits or ())
    shown["focus_search"] = None if is_of_patches or options.focus_search == "quick" else "full"
    hidden = {"reset", "reshuffle", *(WHOLE_SLIDE_OPTIONS if is_of_patches else ())}
    return as_command_line({name: value for name, value in shown.items() if name not in hidden})


def _check_hold_out(hold_out: Sequence[str], rows: Sequence[SlideRow], placed: Mapping[str, Any]) -> None:
    """Raise if a centre to hold out does not exist or has no known patient, or if no centre would remain."""
    centres = sorted({row.centre for row in rows})
    for centre in hold_out:
        if centre not in centres or set(centres) <= set(hold_out):
            raise SetupError(
                f"cannot hold out {centre!r}: the centres are {', '.join(centres)}, and one must stay. "
                "--hold-out holds until it is changed; --hold-out '' switches it off"
            )
        if not any(row.source_key in placed for row in rows if row.centre == centre):
            raise SetupError(f"cannot hold out {centre!r}: none of its patients is known; see --patient-from")


def _cut_in_threads(
    dataset: Dataset,
    slides: Sequence[SlideColumns],
    cutter: Cutter,
    target: Target,
    progress: Counting | None,
) -> Iterator[tuple[SlideColumns, Future[_Cut]]]:
    """Yield each slide in order, with a future of its tiles. Only a few are cut ahead, to bound memory."""
    without_source: list[str] = []

    def cut(cells: SlideColumns) -> _Cut:
        slide = SlidePixels(dataset, cells["slide_id"], cells["key"])
        if is_too_coarse(slide.record, cutter.options):
            raise _TooCoarseError
        if slide.has_only_tiff:
            slide.read("tiff", 0, Box(0, 0, 1, 1))  # This raises if the TIFF is lost too.
            without_source.append(cells["slide_id"])
        elif slide.needs_source("normalized"):
            slide.record.unchanged_source()  # This raises if the tiles could not be read later.
        return slide.record, *cutter.cut(slide, target)

    with ThreadPoolExecutor(_SLIDES_AT_ONCE) as pool:
        for start in range(0, len(slides), _SLIDES_AT_ONCE):
            batch = slides[start : start + _SLIDES_AT_ONCE]
            yield from [(cells, pool.submit(cut, cells)) for cells in batch]
            if progress:
                progress(start + len(batch), len(slides))
    if without_source:
        notify(
            f"the sources of {counted(sorted(without_source), 'slides')} are gone, changed or out of reach; "
            f"read their tiles from the stored TIFFs: {TIFF_ADVICE}"
        )


def is_too_coarse(record: Record, options: TileOptions) -> bool:
    """Return whether a slide's tiles would be enlarged too much from the scan, counting a run's --mpp too."""
    if record.mosaic or not (record.mpp and options.mpp):
        return False
    return record.mpp / min(record.downsample, 1) > _SCALE_SLACK * options.max_enlargement * options.mpp


def _index_rows(
    cuts: Iterator[tuple[SlideColumns, Future[_Cut]]],
    annotations: AnnotationFiles,
    cutter: Cutter,
    result: IndexSummary,
) -> Iterator[pa.Table]:
    """Yield the complete rows of the index in batches, and count them and what is left out in `result`."""
    options, empty, too_coarse, beyond_limits = cutter.options, [], [], Counter[str]()
    for cells, future in cuts:
        slide_id = cells["slide_id"]
        try:
            record, tiles, span = future.result()
            if not len(tiles := _within_limits(tiles, options, beyond_limits)):
                empty.append(slide_id)
                continue
            # Annotations are applied in this thread, one slide at a time, because a parsed file can be large.
            tiles = annotations.label_tiles(tiles, span, record, cells["slide_label"])
        except _TooCoarseError:
            too_coarse.append(slide_id)
            continue
        except _SLIDE_ERRORS as error:
            result.failures[slide_id] = str(error)
            continue
        if not len(tiles):
            continue
        mpp = record.mpp and record.mpp * span / options.size
        geometry = {"span": span, "size": options.size, "mpp": mpp, "downsample": record.downsample}
        for part in fill_columns(tiles, cells | geometry | {"label": cells["slide_label"]}, cutter.schema):
            part = hold_out_centres(part, options.hold_out) if options.hold_out else part
            result.add(part)
            yield part

    coarseness = (
        f"{counted(too_coarse, 'slides', '[is|are]')} left out, because the pixels would be enlarged over "
        f"{options.max_enlargement:g} times; give a coarser --mpp, or raise --max-enlargement"
    )
    if not result.slides:  # Raising before the file is complete leaves any earlier index in place.
        causes = (f"{slide_id}: {reason}" for slide_id, reason in result.failures.items())
        advice = coarseness if too_coarse else "lower --size, --mpp or --min-tissue, or loosen another limit"
        raise SetupError(f"no slide gives a tile; {next(causes, advice)}")
    if too_coarse:
        notify(coarseness)
    if empty:
        notify(f"{counted(empty, 'slides', '[has|have]')} no whole tile within the limits")
    for limit, count in (+beyond_limits).items():
        option = as_command_line({limit: getattr(options, limit)})
        notify(f"{counted(count, 'tiles', '[is|are]')} left out by {option}")
    annotations.give_notices()


def _within_limits(tiles: pa.Table, options: TileOptions, left_out: Counter[str]) -> pa.Table:
    """Return the tiles whose scores are within the limits, and count the others by limit in `left_out`."""
    for limit, condition in limit_conditions(options).items():
        kept = tiles.filter(condition)
        left_out[limit] += len(tiles) - len(kept)
        tiles = kept
    return tiles
