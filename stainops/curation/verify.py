"""Verify a dataset, and rewrite only what is damaged. It runs in this process: damage is rare and small."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from stainops.archive.names import match_glob
from stainops.archive.sources import SlideSource
from stainops.errors import DamagedError, StainopsError
from stainops.pipeline.apply import Work, encode_block, stored_chunks
from stainops.pipeline.estimate import restore_ledger
from stainops.store.dataset import Dataset
from stainops.store.images.moves import finish_moves
from stainops.store.images.outputs import writers_of
from stainops.store.images.writer import Damage, Writer, write_files
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.ledger import MASKS
from stainops.store.records import Plan


@dataclass(frozen=True)
class Inspection:
    slide_id: str
    damage: list[Damage]
    unrepaired: str | None = None
    """Why a repair that was asked for did not succeed."""


def verify(
    dataset: Dataset, *, only: str = "*", quick: bool = False, repair: bool = False
) -> Iterator[Inspection]:
    """An inspection of each slide that has output and whose ID fits the glob `only`."""
    with Lease(dataset.root) if repair else nullcontext() as lease:
        if lease:
            finish_moves(dataset := replace(dataset, lease=lease.number))
        index = Index(dataset)
        finished = [row.slide_id for row in index.sorted_rows() if row.has_output]
        for slide_id in sorted(match_glob(finished, only)):
            inspection = Inspection(slide_id, _find_damage(dataset, slide_id, quick=quick))
            if lease and inspection.damage:
                lease.check()
                inspection = _repaired(index, inspection, quick)
            yield inspection


def _find_damage(dataset: Dataset, slide_id: str, *, quick: bool) -> list[Damage]:
    """Read every byte of a slide's outputs; if `quick`, only see that their files exist."""
    if (record := dataset.record(slide_id)) is None:
        return [Damage(dataset.record_file(slide_id), "the record is missing or damaged")]
    masks = dataset.ledger.slide(record.key) / MASKS
    found = [] if masks.entry() else [Damage(masks, f"the masks of {slide_id} are missing")]
    try:
        dataset.file_list(record)
    except DamagedError as error:
        found.append(Damage(dataset.ledger.file_list(record.key), str(error)))
    if (plan := dataset.plan(record.key)) is None:
        return [
            Damage(dataset.ledger.plan(record.key), f"the plan of {slide_id} is missing or damaged"),
            *found,
        ]
    for writer in writers_of(dataset, Plan(record=record, kept=plan.kept), record.outputs):
        found += writer.find_damage(quick=quick)
    return found


def _repaired(index: Index, inspection: Inspection, quick: bool) -> Inspection:
    dataset, slide_id, damage = index.dataset, inspection.slide_id, inspection.damage
    try:
        if (record := dataset.record(slide_id)) is None:
            index.begin([slide_id])
            dataset.record_file(slide_id).delete()
            return replace(inspection, unrepaired="it is now marked unfinished; `stainops run` will redo it")
        if any(item.file.key_under(dataset.ledger.slide(record.key)) for item in damage):
            restore_ledger(dataset, slide_id)
            # Without the plan, the outputs could not be checked.
            damage = damage + [
                item for item in _find_damage(dataset, slide_id, quick=quick) if item not in damage
            ]
        dataset.file_list(record)  # which only a run can list again
        plan = dataset.finished(slide_id)
        for writer in writers_of(dataset, plan, record.outputs):
            if own := [item for item in damage if writer.owns(item.file)]:
                _mend(dataset, plan, writer, own)
    except StainopsError as error:
        return Inspection(slide_id, damage, str(error))
    return Inspection(slide_id, damage)


def _mend(dataset: Dataset, plan: Plan, writer: Writer, damage: Sequence[Damage]) -> None:
    """Encode the blocks concerned again, and write of their files only the damaged and the missing."""
    blocks = sorted({block for item in damage for block in item.blocks})  # finer tiers feed coarser ones
    from_source = any(block.tier == 0 for block in blocks)
    work = Work(
        dataset, dataset.source(plan.record) if from_source else SlideSource(plan.record.slide_id), plan
    )
    writer = replace(writer, scratch=writer.scratch / "repair")  # apart from what a killed run has begun
    writer.scratch.delete_tree()
    damaged = {item.file for item in damage}
    for block in blocks:
        children = [stored_chunks([writer], child) for child in writer.layout.children(block)]
        files, _ = encode_block(work, [writer], block, children)
        dataset.fence()
        write_files({file: parts for file, parts in files.items() if file in damaged or not file.entry()})
    if damaged.difference(*map(writer.files, blocks)):
        dataset.fence()
        writer.finish()
        writer.scratch.delete_tree()
