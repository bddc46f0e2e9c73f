"""`stainops verify`: check a dataset's files, and rewrite only those that are damaged.

Repairs run in this process and not on the engine, because damage is rare and small.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from stainops.archive.names import match_finished
from stainops.archive.sources import SlideSource
from stainops.errors import DamagedError, StainopsError
from stainops.pipeline.apply import SlideWork, encode_block, read_coarse_chunks
from stainops.pipeline.restore import restore_ledger
from stainops.store.dataset import Dataset
from stainops.store.images.moves import finish_moves, place_tiffs
from stainops.store.images.outputs import writers_of
from stainops.store.images.writer import Damage, Writer, write_files
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.ledger import MASKS
from stainops.store.records import Plan


@dataclass(frozen=True)
class Inspection:
    """The damage that was found in one slide's files."""

    slide_id: str
    damage: list[Damage]
    repair_error: str | None = None
    """The reason why a requested repair did not succeed, if it did not."""


def verify(
    dataset: Dataset, *, only: str = "*", quick: bool = False, repair: bool = False
) -> Iterator[Inspection]:
    """Check each slide that has output and whose ID matches the glob `only`, and yield the results.

    `quick` checks only that the files exist. `repair` takes the lease, rewrites the damaged files, and
    moves any TIFF that is in the wrong folder.
    """
    with Lease(dataset.root) if repair else nullcontext() as lease:
        if lease:
            finish_moves(dataset := replace(dataset, lease=lease.number))
        index = Index(dataset)
        if lease:
            place_tiffs(index)
        for slide_id in match_finished(index.sorted_rows(), only):
            inspection = Inspection(slide_id, _find_damage(dataset, slide_id, quick=quick))
            if lease and inspection.damage:
                lease.check()
                inspection = _repair_slide(index, inspection, quick)
            yield inspection
        if lease:
            lease.check()
            place_tiffs(index)  # A lost TIFF has been written again as if its slide were usable.


def _find_damage(dataset: Dataset, slide_id: str, *, quick: bool) -> list[Damage]:
    """Return the damage in a slide's ledger files and outputs. Every byte is read, unless `quick`."""
    if (record := dataset.record(slide_id)) is None:
        return [Damage(dataset.record_file(slide_id), "the record is missing or damaged")]
    masks = dataset.ledger.slide(record.key) / MASKS
    found = [] if masks.entry() else [Damage(masks, f"the masks of {slide_id} are missing")]
    try:
        dataset.file_list(record)
    except DamagedError as error:
        found.append(Damage(dataset.ledger.file_list(record.key), str(error)))
    if (plan := dataset.plan(record.key)) is None:
        lost_plan = Damage(dataset.ledger.plan(record.key), f"the plan of {slide_id} is missing or damaged")
        return [lost_plan, *found]
    for writer in writers_of(dataset, Plan(record=record, kept=plan.kept), record.outputs):
        found += writer.find_damage(quick=quick)
    return found


def _repair_slide(index: Index, inspection: Inspection, quick: bool) -> Inspection:
    """Repair a slide, and return its inspection with any further damage found and any failure."""
    dataset, slide_id, damage = index.dataset, inspection.slide_id, inspection.damage
    try:
        if (record := dataset.record(slide_id)) is None:
            index.begin([slide_id])
            dataset.record_file(slide_id).delete()
            return replace(
                inspection, repair_error="it is now marked unfinished; `stainops run` will redo it"
            )
        if any(item.file.path_under(dataset.ledger.slide(record.key)) for item in damage):
            restore_ledger(dataset, slide_id)
            # The outputs could not be checked while the plan was missing, so check them now.
            found = _find_damage(dataset, slide_id, quick=quick)
            damage = damage + [item for item in found if item not in damage]
        dataset.file_list(record)  # This raises if the list is damaged, since only a run can rebuild it.
        plan = dataset.finished_plan(slide_id)
        for writer in writers_of(dataset, plan, record.outputs):
            if output_damage := [item for item in damage if writer.owns(item.file)]:
                _repair_output(dataset, plan, writer, output_damage)
    except StainopsError as error:
        return Inspection(slide_id, damage, str(error))
    return Inspection(slide_id, damage)


def _repair_output(dataset: Dataset, plan: Plan, writer: Writer, damage: Sequence[Damage]) -> None:
    """Encode the affected blocks of one output again, and write only the damaged and missing files."""
    blocks = sorted({block for item in damage for block in item.blocks})  # Finer blocks must come first.
    from_source = any(block.tier == 0 for block in blocks)
    source = dataset.source(plan.record) if from_source else SlideSource(plan.record.slide_id)
    work = SlideWork(dataset, source, plan)
    # A folder of its own keeps the repair apart from the temporary files of a killed run.
    writer = replace(writer, scratch=writer.scratch / "repair")
    writer.scratch.delete_tree()
    damaged = {item.file for item in damage}
    for block in blocks:
        children = [read_coarse_chunks([writer], child) for child in writer.layout.children(block)]
        files, _ = encode_block(work, [writer], block, children)
        dataset.require_lease()
        write_files({file: parts for file, parts in files.items() if file in damaged or not file.entry()})
    if damaged.difference(*map(writer.files, blocks)):
        dataset.require_lease()
        writer.finish()
        writer.scratch.delete_tree()
