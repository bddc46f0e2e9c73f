"""The main job as a Prefect flow: one task for each stage, never one for each slide or tile."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from prefect import State, flow, task
from prefect.artifacts import create_table_artifact
from prefect.events import emit_event
from prefect.exceptions import TerminationSignal
from prefect.states import Completed, Failed

from flows.credentials import PlainSettings, PlainUrl
from flows.guard import guarded
from flows.logs import logging_to_prefect
from stainops.errors import SetupError
from stainops.pipeline.run import started
from stainops.pipeline.summarize import Summary
from stainops.settings import Settings

T = TypeVar("T")

DRIFT_EVENT = "stainops.centre.drifted"
_FAILURES_LISTED = 1000
_FAILURES_NAMED = 3
_DEFAULTS = Settings()


@guarded
@flow(name="stainops", persist_result=False)
def normalize_archive(source: PlainUrl, dest: PlainUrl, settings: PlainSettings = _DEFAULTS) -> State[Any]:
    """Separate and normalise the new and changed slides of an archive.

    Args:
        source: A folder, prefix or single slide. Credentials belong in the worker's environment.
        dest: The dataset to create or add to.
        settings: The options of `stainops run`.
    """
    try:
        with logging_to_prefect(), started(source, dest, settings) as run:
            backlog = _stage("discover", run.discover)
            _stage("estimate and apply", lambda: run.process(backlog))
            summary = _stage("summarize", run.summarize)
    except SetupError as error:
        return Failed(name="CouldNotStart", message=str(error))
    _publish(summary, dest)
    return _state(summary)


def _stage(name: str, work: Callable[[], T]) -> T:
    """Stages share their data by closure: Prefect would walk through arguments, slide by slide."""

    @task(name=name, persist_result=False)
    def stage() -> T:
        try:
            return work()
        except SystemError as error:  # what Ray makes of Prefect's signal to stop, if it comes during a wait
            if isinstance(error.__cause__, TerminationSignal):
                raise error.__cause__ from None
            raise

    return stage()


def _publish(summary: Summary, dest: str) -> None:
    centres = [centre._asdict() for centre in filter(None, [*summary.centres, summary.overall])]
    create_table_artifact(centres, key="nmi-by-centre", description="NMI before and after, by centre")
    failures = [{"slide": row.slide_id, "reason": row.reason} for row in summary.failures[:_FAILURES_LISTED]]
    description = f"{len(failures)} of {len(summary.failures)} failed slides; `stainops status` lists all"
    create_table_artifact(failures, key="failed-slides", description=description)
    for drift in summary.drifts:
        resource = {"prefect.resource.id": f"stainops.centre.{drift.centre}", "stainops.dataset": dest}
        emit_event(DRIFT_EVENT, resource, payload=asdict(drift))


def _state(summary: Summary) -> State[Any]:
    if summary.succeeded:
        return Completed(message=summary.headline)
    causes = [f"{row.slide_id}: {row.reason}" for row in summary.failures[:_FAILURES_NAMED]]
    message = ". ".join(filter(None, [summary.headline, *causes, summary.unsaved]))
    return Failed(name="SlidesFailed" if summary.failures else "Failed", message=message)
