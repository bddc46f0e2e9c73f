"""A run: the four stages in order, under the dataset's lease."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

from stainops.archive.cohort.naming_rules import check_cohort
from stainops.engine import open_engine
from stainops.errors import SetupError, StorageError
from stainops.notices import collect_notices, notify
from stainops.pipeline import recipe
from stainops.pipeline.backlog import Backlog, Job, Progress, Watcher, explain_unaccepted
from stainops.pipeline.discover import Archive, discover, list_archive
from stainops.pipeline.forecast import require_room
from stainops.pipeline.summarize import Summary, summarize
from stainops.pipeline.updates import clear_away, recovered, update_records
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset, Manifest
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.ledger import Ledger
from stainops.store.records import Record
from stainops.store.tables import SlideRow

log = logging.getLogger(__name__)

_CHECKPOINT = 300.0  # seconds between writes of the tables
_FAILURE_DELAY = 10.0  # and at most until a failure is in the ledger


def run(source: str | os.PathLike[str], dest: str | os.PathLike[str], **settings: Any) -> Summary:
    """Process the new and changed slides of an archive, as `stainops run` does.

    Args:
        source: A folder, a prefix or one slide: a path or URL.
        dest: The dataset to create or add to.
        **settings: The options of `stainops run`, with underscores for hyphens.

    Returns:
        What the run did. `succeeded` is False if a slide failed; `failures` says which, and why.

    Raises:
        SetupError: If the run cannot start.

    Example:
        >>> summary = stainops.run("slides", "dataset", table="cohort.csv", engine="inline")
        >>> summary.headline
        '12 done, 0 rejected, 0 failed, 0 already finished'
    """
    paths = {name: os.fspath(value) for name, value in settings.items() if isinstance(value, os.PathLike)}
    with Run(os.fspath(source), os.fspath(dest), Settings.checked(**settings | paths)) as current:
        current.discover()
        current.process()
        return current.summarize()


class Run(ExitStack):
    """The stages one by one, for a caller that wants to wrap each. Leaving it releases the lease."""

    def __init__(self, source: str, dest: str, settings: Settings, *, wait: bool = False) -> None:
        """`wait` is for a caller that queues: another run may then take as long as it likes."""
        super().__init__()
        self._wait = wait
        self._urls = source, dest
        self._settings = settings
        self._ended: list[SlideRow] = []
        self._has_unsaved_failure = False

    def __enter__(self) -> Self:
        return self

    def discover(self) -> Backlog:
        """List the archive, take the lease, and decide what each slide needs. Raises `SetupError`."""
        try:
            with collect_notices() as notices:
                self._backlog = self._discover()
        except StorageError as error:
            raise SetupError(str(error)) from None
        for notice in dict.fromkeys(notices):  # The tables may have been read and joined twice.
            notify(notice)
        counts = len(self._backlog.listed), len(self._backlog.to_process)
        log.info("%d slides under %s, %d to process", counts[0], self._urls[0], counts[1])
        return self._backlog

    def process(self, watch: Watcher | None = None) -> None:
        """Estimate and apply. They interleave, so that slides finish steadily."""
        backlog = self._backlog
        self._lease.check()
        clear_away(self._index, backlog)
        update_records(self._index, backlog.to_update, backlog.listed)
        for slide_id, row in backlog.to_update.items():
            if row.slide_id != slide_id:
                log.info("%s is now %s", slide_id, row.slide_id)
        self._restore_ledgers()
        for failure in backlog.refused:
            self._end(failure)
        if backlog.to_process:
            self._index.begin(job.slide.id for job in backlog.to_process)
            self._process(backlog.to_process, watch)

    def summarize(self) -> Summary:
        self._lease.check()
        rows = self._index.sorted_rows()
        check_cohort(rows)
        explain_unaccepted(self._settings.accept, rows)
        return summarize(self._index, [row.slide_id for row in self._ended], self._backlog.up_to_date)

    def _discover(self) -> Backlog:
        """All that can be checked is checked before anything is written."""
        settings = self._settings
        source, dest = Location.parse(self._urls[0], "source"), Location.parse(self._urls[1], "dest")
        archive, manifest = recipe.preflight(source, dest, settings)
        if not (dest / "dataset.json").entry():
            self._first_jobs(archive, dest)  # so that a faulty table leaves no DEST behind
        self._lease = self.enter_context(Lease(dest, wait=self._wait))
        if self._lease.has_waited:
            archive = list_archive(source, dest, settings)
        stored = recipe.binding(dest, settings, checked=manifest)  # another run may have made it meanwhile
        manifest = stored or manifest or self._cohort_manifest(archive, dest)

        self._index = index = recovered(Dataset(dest, manifest, self._lease.number))
        backlog = discover(archive, index, settings)
        wanted = recipe.with_outputs(index.dataset.manifest, settings)
        if backlog.to_process:
            require_room(Dataset(dest, wanted), backlog.to_process)
        if wanted != index.dataset.manifest or not stored:
            index.dataset, index.changed = index.dataset.with_manifest(wanted), True
        if archive.memo:
            Ledger(dest).recognised.write(archive.memo)
        return backlog

    def _first_jobs(self, archive: Archive, dest: Location) -> list[Job]:
        """What a dataset that has no reference yet would have to process."""
        index = Index(Dataset(dest, recipe.stand_in(self._settings)))
        return discover(archive, index, self._settings).to_process

    def _cohort_manifest(self, archive: Archive, dest: Location) -> Manifest:
        from stainops.pipeline.recipe import cohort_manifest

        self.enter_context(open_engine(self._settings))  # one cluster for the candidates and the run
        return cohort_manifest(self._first_jobs(archive, dest), self._settings)

    def _restore_ledgers(self) -> None:
        dataset, rows = self._index.dataset, self._index.rows
        with_lists = [
            (row.key, slide)
            for slide in self._backlog.listed.values()
            if slide.file_list
            and (row := rows.get(slide.id))
            and row.has_output
            and row.source_version == slide.version
        ]
        dataset.root.each(lambda pair: dataset.write_file_list(*pair), with_lists)
        if lost := self._index.without_ledger():
            from stainops.pipeline.tasks import restore_ledgers  # which imports Dask

            log.warning("%d slides have lost their files under ledger/; rebuilding them", len(lost))
            for slide_id, reason in restore_ledgers(self._index.dataset, lost, self._settings).items():
                log.warning("the ledger of %s is not wholly rebuilt: %s", slide_id, reason)
            self._index.changed = True  # the report shows their pictures

    def _process(self, jobs: Sequence[Job], watch: Watcher | None) -> None:
        from stainops.pipeline.tasks import process  # which imports Dask

        index, progress = self._index, Progress(len(jobs))
        unfinished = {job.slide.id for job in jobs}
        tables_saved = failures_saved = time.monotonic()
        try:
            with closing(process(index.dataset, jobs, self._settings, progress)) as steps:
                for outcomes in steps:
                    self._lease.check()
                    for job, result in outcomes:
                        self._end(
                            SlideRow.of(result) if isinstance(result, Record) else job.failure(result.reason)
                        )
                        unfinished.discard(job.slide.id)
                        progress.ended += 1
                    if watch:
                        watch(progress)
                    if time.monotonic() - failures_saved > _FAILURE_DELAY:
                        self._save_failures()
                        failures_saved = time.monotonic()
                    if time.monotonic() - tables_saved > _CHECKPOINT:
                        with suppress(StorageError):  # the records stand, and the summary says if this lasts
                            index.save(unfinished=unfinished)
                        tables_saved = time.monotonic()
        finally:
            if unfinished and self._lease.is_held:
                self._save_failures()

    def _save_failures(self) -> None:
        with suppress(StorageError):
            if self._has_unsaved_failure:
                self._index.save_failures()
            self._has_unsaved_failure = False

    def _end(self, row: SlideRow) -> None:
        index = self._index
        if row.status == "failed":
            if row.slide_id in index.rows:
                with suppress(StorageError):
                    index.reload([row.slide_id])
            if (earlier := index.rows.get(row.slide_id)) and earlier.has_output:
                row = row.replace(reason=f"{row.reason}; the earlier output is kept")
            self._has_unsaved_failure = True
        else:
            index.put(row.slide_id, row)
        index.fail(row.slide_id, row if row.status == "failed" else None)
        self._ended.append(row)
        remark = row.reason or ", ".join(row.flags)
        level = logging.WARNING if row.status == "failed" else logging.INFO
        log.log(level, "%s %s%s", row.slide_id, row.status, remark and f": {remark}")
