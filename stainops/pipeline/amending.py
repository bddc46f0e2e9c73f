"""Bring a slide's record up to date without touching its pixels."""

from stainops.archive.description import Description
from stainops.archive.identity import sampled_digest
from stainops.pipeline.discover import Job
from stainops.store.dataset import Dataset
from stainops.store.outputs import publish
from stainops.store.records import Plan, Record


def amend(dataset: Dataset, job: Job) -> Record | None:
    """Store a new description or address. Returns None if the slide has to be processed after all."""
    old = dataset.record(job.slide.id)
    if old is None:
        return None
    new = old.model_copy(update=job.particulars())
    rescaled = new.table_mpp != old.table_mpp
    # A copy gets a new ETag or time, so after a move only sizes and content can show a change.
    replaced = new.source != old.source and (
        [file.size for file in new.source_files] != [file.size for file in old.source_files]
        or sampled_digest(job.slide.files) != old.source_digest
    )
    # For pixels that were not resampled, a corrected scale is only metadata.
    relabelled = old.status == "done" and new.table_mpp and dataset.manifest.settings.mpp is None
    if replaced or (rescaled and not relabelled):
        dataset.write_record(old.model_copy(update={"source": new.source}))
        return None
    if rescaled:
        new = new.model_copy(update={"mpp": new.table_mpp})
        publish(dataset, Plan(record=new, kept=dataset.finished(job.slide.id).kept))
    else:
        dataset.write_record(new)
    return new


def redescribe(dataset: Dataset, slide_id: str, description: Description) -> Record | None:
    """The same for a slide that has left the archive, whose scale can therefore no longer change."""
    if record := dataset.record(slide_id):
        record = record.model_copy(update=description.model_dump())
        dataset.write_record(record)
    return record
