"""Show a flow run's results in Prefect, as its log, artifacts, events and final state."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from prefect import State, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.events import emit_event
from prefect.exceptions import FailedRun
from prefect.states import Completed, Failed

from stainops.errors import counted
from stainops.pipeline.summarize import Summary

_DRIFT_EVENT = "stainops.centre.drifted"
_FAILURES_IN_TABLE = 1000
_FAILURES_IN_MESSAGE = 3
# This matches anything that Markdown might read as markup or a link, within a line or at its start.
_MARKUP = re.compile(r"[\\`*~<>\[\]&|@#\n\r]|(?<![^\W_])_|_(?![^\W_])|://|www\.|^\s|^[-+=]|^\d+[.)]\s", re.I)


def publish(summary: Summary, dest: str) -> None:
    """Publish tables of the NMI by centre and of the failed slides, and an event for each centre's drift."""
    centres = [centre._asdict() for centre in filter(None, [*summary.centres, summary.overall])]
    _publish_table(centres, key="nmi-by-centre", description="NMI before and after, by centre")
    listed = summary.failures[:_FAILURES_IN_TABLE]
    failures = [{"slide": row.slide_id, "reason": row.reason} for row in listed]
    description = (
        f"{len(failures)} of {counted(len(summary.failures), 'failed slides')}; see `stainops status`"
    )
    _publish_table(failures, key="failed-slides", description=description)
    for drift in summary.drifts:
        resource = {"prefect.resource.id": f"stainops.centre.{drift.centre}", "stainops.dataset": dest}
        emit_event(_DRIFT_EVENT, resource, payload=asdict(drift))


def describe_failures(output: str, failures: Mapping[str, str]) -> list[str]:
    """Return one sentence about the slides for which `output` could not be made, or none if none failed."""
    first = [f"{slide_id}: {reason}" for slide_id, reason in failures.items()][:1]
    return [
        f"{counted(len(failures), 'slides', '[has|have]')} no {output}, such as {cause}" for cause in first
    ]


def final_state(summary: Summary, later_errors: Sequence[str]) -> State[Any]:
    """Return the state that a flow run ends in. `later_errors` are those of the tile and feature stages."""
    if summary.succeeded and not later_errors:
        return Completed(message=summary.headline)
    failed = [f"{row.slide_id}: {row.reason}" for row in summary.failures[:_FAILURES_IN_MESSAGE]]
    message = ". ".join(filter(None, [summary.headline, *failed, summary.unsaved, *later_errors]))
    return Failed(name="SlidesFailed" if summary.failures else "Failed", message=message)


@contextmanager
def log_to_prefect() -> Iterator[None]:
    """Send the log of stainops to the current flow run."""
    run_logger = get_run_logger()
    logging.getLogger("prefect.flow_runs").addFilter(_is_informative)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_logger.log(record.levelno, "%s", record.getMessage())

    logger, handler = logging.getLogger("stainops"), Forward()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def escape_markdown(text: str) -> str:
    """Return Markdown that displays `text` literally, on one line. Ordinary names are returned unchanged."""
    if not _MARKUP.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def _publish_table(rows: list[dict[str, Any]], key: str, description: str) -> None:
    """Publish a table artifact, escaping its text because Prefect's UI renders cells as Markdown."""
    cells = [{k: escape_markdown(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
    create_table_artifact(cells, key=key, description=description)


def _is_informative(record: logging.LogRecord) -> bool:
    """Return False for the "unexpected exception" that Prefect logs even after a deliberate failed state."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, FailedRun) and str(record.msg).startswith("Engine execution exited"))
