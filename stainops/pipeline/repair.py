"""Verify a dataset, and rewrite only what is damaged. It runs in this process: damage is rare and small."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stainops.errors import StainopsError
from stainops.pipeline.apply import Work, encode_block, stored_chunks
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.outputs import writers_of
from stainops.store.outputs.writer import Damage, Writer, write_files
from stainops.store.records import Plan
from stainops.store.verification import RECORD, find_damage


@dataclass(frozen=True)
class Finding:
    slide_id: str
    damage: list[Damage]
    unrepaired: str | None = None
    """Why a repair that was asked for did not succeed."""


def verify(
    dataset: Dataset, *, only: str = "*", quick: bool = False, repair: bool = False
) -> Iterator[Finding]:
    """A finding for each slide that has output and whose ID fits the glob `only`."""
    with Lease(dataset.root) if repair else nullcontext() as lease:
        index = Index(dataset)
        for row in index.sorted_rows():
            if row.has_output and (row.slide_id == only or fnmatchcase(row.slide_id, only)):
                damage = find_damage(dataset, row.slide_id, quick=quick)
                if lease:
                    lease.check()
                unrepaired = _repair(index, row.slide_id, damage) if damage and repair else None
                yield Finding(row.slide_id, damage, unrepaired)


def _repair(index: Index, slide_id: str, damage: Sequence[Damage]) -> str | None:
    dataset = index.dataset
    try:
        if damage[0].file == dataset.folder(slide_id) / RECORD:
            if record := dataset.record(slide_id):  # if the slide cannot be redone, this is all that is left
                record.unchanged_source()
            index.begin([slide_id])
            damage[0].file.delete()
            return "it is now marked unfinished; `stainops run` will redo it"
        plan = dataset.finished(slide_id)
        for writer in writers_of(dataset, plan, plan.record.outputs):
            _mend(dataset, plan, writer, [item for item in damage if writer.owns(item.file)])
    except StainopsError as error:
        return str(error)
    return None


def _mend(dataset: Dataset, plan: Plan, writer: Writer, damage: Sequence[Damage]) -> None:
    """Encode the blocks concerned again, and write of their files only the damaged and the missing."""
    blocks = sorted({block for item in damage for block in item.blocks})  # finer tiers feed coarser ones
    from_source = any(block.tier == 0 for block in blocks)
    work = Work(dataset, plan.record.unchanged_source() if from_source else (), plan)
    damaged = {item.file for item in damage}
    for block in blocks:
        children = [stored_chunks([writer], child) for child in writer.layout.children(block)]
        files, _ = encode_block(work, [writer], block, children)
        write_files({file: parts for file, parts in files.items() if file in damaged or not file.entry()})
    if damaged.difference(*map(writer.files, blocks)):
        writer.finish()
        writer.scratch.delete_tree()
