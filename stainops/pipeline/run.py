"""A run: the four stages in order, under the dataset's lease."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.pipeline import pinning
from stainops.pipeline.amending import amend, redescribe
from stainops.pipeline.cohort import cohort_manifest
from stainops.pipeline.discover import Archive, Backlog, Job, discover, failures_ended, memo_file
from stainops.pipeline.processing import Steps, engine_for, process
from stainops.pipeline.progress import Progress, Watcher
from stainops.pipeline.summarize import Summary, summarize
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.records import Record
from stainops.store.tables import SlideRow

log = logging.getLogger(__name__)

# Seconds between writes of the tables. Only they hold a failure, so one brings the next write forward.
_CHECKPOINT, _CHECKPOINT_ON_FAILURE = 300.0, 20.0


def run(source: str, dest: str, settings: Settings, watch: Watcher | None = None) -> Summary:
    """Process what is new under `source` into `dest`. Raises `SetupError` if that cannot start."""
    with started(source, dest, settings) as current:
        current.process(current.discover(), watch)
        return current.summarize()


@contextmanager
def started(source_url: str, dest_url: str, settings: Settings) -> Iterator["Run"]:
    """Check all that can be checked, and only then take the lease and pin the recipe."""
    with ExitStack() as stack:
        try:
            source, dest = Location.parse(source_url, "source"), Location.parse(dest_url, "dest")
            archive, manifest = pinning.preflight(source, dest, settings)
            lease = stack.enter_context(Lease(dest))
            # Another run may have made it while this one waited.
            if pinned := pinning.pinned(dest, settings.recipe(), checked=manifest):
                dataset = Dataset(dest, pinned)
            else:
                if manifest is None:
                    stack.enter_context(engine_for(settings))
                    manifest = cohort_manifest(archive, settings)
                dataset = Dataset.create(dest, manifest)
            if archive.memo:
                memo_file(dest).write(archive.memo)
            index = Index(dataset)
            for slide_id in index.notice_deletions():
                if not any(dataset.folder(slide_id).entries()):  # its previews must not outlive it
                    dataset.erase(slide_id)
        except StorageError as error:
            raise SetupError(str(error)) from None
        yield Run(archive, index, lease, settings)


class Run:
    """The stages one by one, for a caller that wants to wrap each."""

    def __init__(self, archive: Archive, index: Index, lease: Lease, settings: Settings) -> None:
        self._archive = archive
        self._index = index
        self._lease = lease
        self._settings = settings
        self._ended: list[SlideRow] = []
        self._unchanged = 0
        self._has_unsaved_failure = False

    def discover(self) -> Backlog:
        index, archive = self._index, self._archive
        recorded = index.recorded_rows()
        backlog = discover(archive, recorded, index.rows, self._settings)
        self._lease.check()
        for slide_id in failures_ended(archive, index.rows, backlog, self._settings):
            index.replace(slide_id, recorded.get(slide_id))
        index.unsettle(job.slide.id for job in (*backlog.to_amend, *backlog.to_process))
        index.unsettle(backlog.to_redescribe)
        for notice in archive.notices:
            log.warning("%s", notice)
        log.info(
            "%d slides under %s, %d to process", len(archive.slides), archive.source, len(backlog.to_process)
        )
        return backlog

    def process(self, backlog: Backlog, watch: Watcher | None = None) -> None:
        """Estimate and apply. They interleave, so that slides finish steadily."""
        for job, reason in backlog.refused:
            self._fail(job, reason)
        self._unchanged = backlog.up_to_date
        dataset = self._index.dataset
        for record in dataset.root.each(
            lambda item: redescribe(dataset, *item), backlog.to_redescribe.items()
        ):
            if record:
                self._index.put(SlideRow.of(record))
        if jobs := [*self._amend(backlog.to_amend), *backlog.to_process]:
            progress = Progress(len(jobs))
            with closing(process(dataset, jobs, self._settings, progress)) as steps:
                self._follow(steps, jobs, progress, watch)

    def summarize(self) -> Summary:
        self._lease.check()
        return summarize(self._index, self._ended, self._unchanged)

    def _amend(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Yields those that turn out to need more than a new record."""

        def attempt(job: Job) -> Record | StainopsError | None:
            try:
                return amend(self._index.dataset, job)
            except StainopsError as error:
                return error

        for job, result in zip(jobs, self._index.dataset.root.each(attempt, jobs), strict=True):
            if result is None:
                yield job
            elif isinstance(result, Record):
                self._index.put(SlideRow.of(result))
                self._unchanged += 1
            else:
                self._fail(job, str(result))

    def _follow(self, steps: Steps, jobs: Sequence[Job], progress: Progress, watch: Watcher | None) -> None:
        unfinished, saved = {job.slide.id for job in jobs}, time.monotonic()

        def checkpoint() -> None:
            with suppress(StorageError):  # the records stand, and the summary will say if this lasts
                self._index.save(still_unsettled=unfinished)
            self._has_unsaved_failure = False

        try:
            for outcomes in steps:
                self._lease.check()
                for job, result in outcomes:
                    progress.ended += 1
                    if isinstance(result, Record):
                        self._end(SlideRow.of(result))
                    else:
                        self._fail(job, result.reason)
                    unfinished.discard(job.slide.id)
                if watch:
                    watch(progress)
                interval = _CHECKPOINT_ON_FAILURE if self._has_unsaved_failure else _CHECKPOINT
                if time.monotonic() - saved > interval:
                    checkpoint()
                    saved = time.monotonic()
        finally:
            if unfinished and self._has_unsaved_failure and self._lease.is_held:
                checkpoint()

    def _fail(self, job: Job, reason: str) -> None:
        earlier = self._index.rows.get(job.slide.id)
        if earlier and earlier.has_output:
            with suppress(StorageError):
                earlier = self._index.recorded(job.slide.id)
        self._end(job.failure(reason, earlier))
        self._has_unsaved_failure = True

    def _end(self, row: SlideRow) -> None:
        self._index.put(row)
        self._ended.append(row)
        remark = row.reason or ", ".join(row.flags)
        level = logging.WARNING if row.status == "failed" else logging.INFO
        log.log(level, "%s %s%s", row.slide_id, row.status, remark and f": {remark}")
