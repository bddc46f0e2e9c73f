"""Verify a dataset, and rewrite only what is damaged. It runs in this process: damage is rare and small."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stainops.errors import StainopsError
from stainops.pipeline.apply import Work, encode_block, stored_piece, write_shards
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.verification import RECORD, Damage, find_damage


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
                yield Finding(row.slide_id, damage, _repair(index, damage) if damage and repair else None)


def _repair(index: Index, damage: Sequence[Damage]) -> str | None:
    dataset, slide_id = index.dataset, damage[0].slide_id
    try:
        if damage[0].key == RECORD:
            if record := dataset.record(slide_id):  # if the slide cannot be redone, this is all that is left
                record.unchanged_source()
            index.unsettle([slide_id])
            (dataset.folder(slide_id) / RECORD).delete()
            return "it is now marked unfinished; `stainops run` will redo it"
        plan = dataset.finished(slide_id)
        layout = plan.layout()
        blocks = sorted({item.block for item in damage if item.block})  # finer tiers feed coarser ones
        from_source = any(block.tier == 0 for block in blocks)
        work = Work(dataset, plan.record.unchanged_source() if from_source else (), plan)
        for block in blocks:
            shards, _ = encode_block(
                work, block, [stored_piece(work, child) for child in layout.children(block)]
            )
            write_shards(work, {item.key: shards[item.key] for item in damage if item.block == block})
        if not all(item.block for item in damage):
            dataset.publish(plan)
    except StainopsError as error:
        return str(error)
    return None
