"""Bring a dataset of format 1 to the present format. Only a writer does it: readers open either."""

from stainops.store.dataset import FORMAT_VERSION, Dataset
from stainops.store.index import Index


def migrated(dataset: Dataset) -> Index:
    """The index of the dataset, in the present format.

    Each record is written again with what format 1 left implied, and dataset.json last. Until then the
    dataset is still one of format 1, so a kill needs no recovery.
    """
    index = Index(dataset)
    if dataset.manifest.format_version == FORMAT_VERSION:
        return index

    def spell_out(slide_id: str) -> None:
        if record := dataset.record(slide_id):
            dataset.write_record(record)

    dataset.root.each(spell_out, index.rows)
    index.reload(index.rows)
    index.save()
    index.dataset = dataset.with_manifest(dataset.manifest.replace(format_version=FORMAT_VERSION))
    return index
