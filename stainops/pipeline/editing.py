"""What every writer does first, and how a command other than a run changes a dataset."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stainops.archive.description import Description
from stainops.pipeline.summarize import write_summaries
from stainops.pipeline.updating import update_records
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.migration import migrated
from stainops.store.moving import finish_moves


def recovered(dataset: Dataset) -> Index:
    """The index of a dataset whose lease is held: migrated, and with a killed writer's moves finished."""
    moved = finish_moves(dataset)
    index = migrated(dataset)
    index.begin(moved)
    index.reload(moved)
    for row in index.notice_deletions():
        dataset.ledger(row.key).delete_tree()  # its pictures must not outlive it
    return index


@dataclass(frozen=True)
class Editor:
    index: Index

    def describe(self, descriptions: Mapping[str, Description]) -> None:
        """Give slides new descriptions, by ID. Their scale is not among what can be changed here."""
        index = self.index
        for slide_id in descriptions.keys() & index.failures.keys():
            index.fail(slide_id, index.failures[slide_id].replace(descriptions[slide_id]))
        rows = {i: index.rows[i].replace(said) for i, said in descriptions.items() if i in index.rows}
        update_records(index, rows, {})


@contextmanager
def editing(dest: str | os.PathLike[str]) -> Iterator[Editor]:
    """Hold a dataset's lease, and afterwards bring its tables and report up to date."""
    dataset = Dataset.open(dest)
    with Lease(dataset.root) as lease:
        index = recovered(replace(dataset, lease=lease.number))
        yield Editor(index)
        lease.check()
        write_summaries(index)
