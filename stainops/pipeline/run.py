"""A run: the four stages in order, under the dataset's lease.

The modules that fit and write slides are imported only where they are needed. They load the engine and Dask,
which would slow down a run that has nothing to do.
"""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from stainops.archive.cohort.naming_rules import check_cohort
from stainops.errors import SetupError, StorageError, counted
from stainops.notices import collect_notices, notify, notify_each
from stainops.pipeline import recipe
from stainops.pipeline.backlog import Backlog, Job, Progress, Watcher, explain_unaccepted
from stainops.pipeline.discover.like import copy_memory
from stainops.pipeline.discover.sorting import Archive, discover, list_archive
from stainops.pipeline.summarize import Summary, save_tables, summarize
from stainops.pipeline.updates import discard_abandoned, recover_index, update_records
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store import upgrades
from stainops.store.dataset import Dataset, Manifest
from stainops.store.index import Index
from stainops.store.lease import Lease
from stainops.store.ledger import Ledger
from stainops.store.memory.facts import OF_FORGOTTEN_PATIENT
from stainops.store.records import Record
from stainops.store.tables import SlideRow

log = logging.getLogger(__name__)

_TABLES_INTERVAL = 300.0  # seconds between writes of the tables
_FAILURES_INTERVAL = 10.0  # seconds between writes of new failures to the ledger


def run(source: str | os.PathLike[str], dest: str | os.PathLike[str], **settings: Any) -> Summary:
    """Process the new and changed slides of an archive, as `stainops run` does.

    Args:
        source: The path or URL of the archive: a folder, a prefix in a bucket, or one slide.
        dest: The path or URL of the dataset to create or add to.
        **settings: The options of `stainops run`, with underscores for hyphens, such as `table`, `outputs`
            and `engine`. Paths may be given as `os.PathLike`.

    Returns:
        A `Summary` of the run. `ended` has a row for each slide that was processed. A slide that fails
        raises nothing: `succeeded` is then False, and `failures` says which failed, and why.

    Raises:
        SetupError: The run cannot start, for example because a setting is invalid or conflicts with the
            dataset's, or because another run is writing the dataset.
        StainopsError: The run had to stop, for example because it lost the dataset's lease.

    Example:
        >>> slide = "demo/demo-archive/centre-a/slide-a01.tiff"
        >>> stainops.run(slide, "dataset", engine="inline").headline
        '1 done, 0 rejected, 0 failed, 0 already finished'
        >>> stainops.run(slide, "dataset", engine="inline").headline
        '0 done, 0 rejected, 0 failed, 1 already finished'
    """
    paths = {name: os.fspath(value) for name, value in settings.items() if isinstance(value, os.PathLike)}
    with Run(os.fspath(source), os.fspath(dest), Settings.checked(**settings | paths)) as current:
        current.discover()
        current.process()
        return current.summarize()


class Run(ExitStack):
    """A run whose stages are called one by one, for a caller that wraps each, such as the Prefect flow.

    Use it as a context manager, and call `discover`, `process` and `summarize` in that order. Leaving the
    context releases the lease. With `wait`, it waits for another run on the dataset without a time limit.
    """

    def __init__(self, source: str, dest: str, settings: Settings, *, wait: bool = False) -> None:
        super().__init__()
        self._wait = wait
        self._source, self._dest = source, dest
        self._settings = settings
        self._ended: list[SlideRow] = []
        self._has_unsaved_failure = False

    def discover(self) -> Backlog:
        """List the archive, take the lease, and decide what each slide needs. Raises `SetupError`."""
        try:
            with collect_notices() as notices:
                self._backlog = backlog = self._discover()
        except StorageError as error:
            raise SetupError(str(error)) from None
        for notice in dict.fromkeys(notices):  # The tables may have been read and joined twice.
            notify(notice)
        for line in self.explanation:
            log.info("%s", line)
        listed, to_process = len(backlog.listed), len(backlog.to_process)
        log.info("%s under %s, %d to process", counted(listed, "slides"), self._source, to_process)
        return backlog

    @property
    def explanation(self) -> list[str]:
        """Lines that give the options in force, also from earlier runs, and say how each table was read."""
        options = recipe.options_in_force(self._index.dataset.manifest, self._backlog)
        return [f"Options in force: {options}", *self._backlog.understood]

    def process(self, watch: Watcher | None = None) -> None:
        """Update the changed records, and estimate and apply each slide. `watch` is called with the progress.

        The two stages are interleaved, so that slides finish at a steady rate.
        """
        backlog = self._backlog
        self._lease.check()
        discard_abandoned(self._index, backlog)
        update_records(self._index, backlog.to_update, backlog.listed)
        for slide_id, row in backlog.to_update.items():
            if row.slide_id != slide_id:
                log.info("%s is now %s", slide_id, row.slide_id)
        self._restore_ledgers()
        for failure in backlog.refused:
            self._record_outcome(failure)
        if backlog.to_process:
            self._index.begin(slide_id for job in backlog.to_process for slide_id in job.affected_ids)
            self._process(backlog.to_process, watch)

    def summarize(self) -> Summary:
        """Write the tables and the report, and return the summary of the run."""
        self._lease.check()
        rows = self._index.sorted_rows()
        check_cohort(rows)
        if held := [row.slide_id for row in rows if row.held == OF_FORGOTTEN_PATIENT]:
            notify(
                f"{counted(held, 'slides', '[is|are] held: [it|each] is')} listed under a forgotten patient"
            )
        _explain_replacements(self._backlog.to_process, self._index)
        explain_unaccepted(self._settings.accept, rows)
        return summarize(self._index, [row.slide_id for row in self._ended], self._backlog.up_to_date)

    def _discover(self) -> Backlog:
        """Do the work of `discover`. Everything that can be checked is checked before anything is written."""
        source, dest = Location.parse(self._source, "source"), Location.parse(self._dest, "dest")
        settings, archive, manifest, is_new = recipe.preflight(source, dest, self._settings)
        self._settings = settings
        if is_new:
            self._provisional_backlog(archive, dest)  # A faulty table must raise before DEST is created.
        self._lease = self.enter_context(Lease(dest, wait=self._wait))
        if self._lease.has_waited:
            archive = list_archive(source, dest, settings)
        # Another run may have written the manifest since the preflight.
        stored = recipe.binding_manifest(dest, settings, checked=manifest)
        manifest = stored or manifest or self._cohort_manifest(archive, dest)

        self._index = index = recover_index(Dataset(dest, manifest, self._lease.number))
        backlog = discover(archive, index, settings)
        wanted = recipe.with_run_options(index.dataset.manifest, settings)
        if backlog.to_process:
            from stainops.pipeline.forecast import require_room

            require_room(Dataset(dest, wanted), backlog.to_process)
        if wanted != index.dataset.manifest or not stored:
            index.dataset, index.changed = index.dataset.with_manifest(wanted), True
        if archive.format_cache:
            Ledger(dest).recognised.write(archive.format_cache)
        copy_memory(index, settings)
        index.remember(backlog.statements)
        return backlog

    def _provisional_backlog(self, archive: Archive, dest: Location) -> Backlog:
        """Return the backlog of a dataset that has no reference yet."""
        index = Index(Dataset(dest, recipe.provisional_manifest(self._settings)))
        return discover(archive, index, self._settings)

    def _cohort_manifest(self, archive: Archive, dest: Location) -> Manifest:
        from stainops.engine import open_engine

        self.enter_context(open_engine(self._settings))  # The candidates and the run share one cluster.
        return recipe.cohort_manifest(self._provisional_backlog(archive, dest), self._settings)

    def _restore_ledgers(self) -> None:
        """Make the lists of patches, fingerprints, plans and pictures that finished slides lack."""
        dataset, rows = self._index.dataset, self._index.rows
        patch_lists = [
            (row.key, slide)
            for slide in self._backlog.listed.values()
            if slide.file_list
            and (row := rows.get(slide.id))
            and row.has_output
            and row.source_version == slide.version
        ]
        dataset.root.each(lambda pair: dataset.write_file_list(*pair), patch_lists)
        if lacking := [
            row.slide_id
            for row in rows.values()
            if row.has_output and upgrades.lacks_fingerprint(row, row.glass)
        ]:
            from stainops.pipeline.tasks import add_fingerprints

            self._index.begin(lacking)
            add_fingerprints(dataset, lacking, self._settings)
            self._index.reload(lacking)
        if lost := self._index.slides_without_plan():
            from stainops.pipeline.tasks import restore_ledgers

            log.warning("Rebuilding the lost files under ledger/ of %s", counted(len(lost), "slides"))
            for slide_id, reason in restore_ledgers(self._index.dataset, lost, self._settings).items():
                log.warning("the ledger of %s could not be fully rebuilt: %s", slide_id, reason)
            self._index.changed = True  # The report shows the rebuilt pictures.

    def _process(self, jobs: Sequence[Job], watch: Watcher | None) -> None:
        from stainops.pipeline.tasks import process

        index, progress = self._index, Progress(len(jobs))
        unfinished = {slide_id for job in jobs for slide_id in job.affected_ids}
        tables_saved = failures_saved = time.monotonic()
        try:
            with closing(process(index.dataset, jobs, self._settings, progress)) as steps:
                for outcomes in steps:
                    self._lease.check()
                    for job, result in outcomes:
                        index.reload(job.affected_ids[1:])
                        if result is None:
                            self._leave_out(job)
                        elif isinstance(result, Record):
                            self._record_outcome(SlideRow.of(result))
                        else:
                            self._record_outcome(job.failure(result.reason))
                        unfinished.difference_update(job.affected_ids)
                        progress.ended += 1
                    if watch:
                        watch(progress)
                    if time.monotonic() - failures_saved > _FAILURES_INTERVAL:
                        self._save_failures()
                        failures_saved = time.monotonic()
                    if time.monotonic() - tables_saved > _TABLES_INTERVAL:
                        # The records are already stored, and the summary reports an error that persists.
                        with suppress(StorageError):
                            save_tables(index, unfinished)
                        tables_saved = time.monotonic()
        finally:
            if unfinished and self._lease.is_held:
                self._save_failures()

    def _leave_out(self, job: Job) -> None:
        """Keep a file whose tissue was forgotten out of this run and of later ones, leaving no name."""
        index, statements = self._index, self._index.statements.draft()
        statements.awaited.pop(job.identity.source_key, None)
        index.remember_forgotten(index.forgotten.adding([job.failure("")]))
        index.remember(statements)
        index.fail(job.slide.id, None)
        log.warning("%s is left out, because `stainops forget` removed another scan of it", job.slide.id)

    def _save_failures(self) -> None:
        with suppress(StorageError):
            if self._has_unsaved_failure:
                self._index.save_failures()
            self._has_unsaved_failure = False

    def _record_outcome(self, row: SlideRow) -> None:
        """Put a slide's new row or failure in the index, and log it."""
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


def _explain_replacements(jobs: Sequence[Job], index: Index) -> None:
    """Tell the user what became of each slide whose file was replaced, where that may surprise them."""
    notices = []
    for job in (job for job in jobs if job.predecessor):
        is_named = job.identity.source_key in index.statements.slides
        notices += [
            f"{job.slide.id} is not known to be the tissue that had its name, so it inherits nothing; "
            f"the earlier slide is now {slide_id}"
            + ". A table gives that name a row, which now applies to the new file; check it"
            * is_named
            for slide_id in job.affected_ids[1:]
            if slide_id in index.rows
        ]
        if (row := index.rows.get(job.slide.id)) and job.table_mpp and job.table_mpp == row.outdated_mpp:
            notices.append(
                f"the mpp {job.table_mpp:g} was given for an earlier file of {row.slide_id}, "
                "so the new file's own scale is used"
            )
    notify_each(notices, "notices about replaced files")
