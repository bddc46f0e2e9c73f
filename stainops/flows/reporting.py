"""What a flow run shows in Prefect: its log, artifacts, events and final state."""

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

from stainops.pipeline.summarize import Summary

DRIFT_EVENT = "stainops.centre.drifted"
_FAILURES_LISTED = 1000
_FAILURES_NAMED = 3
# Whatever Markdown might take for markup or a link, anywhere in a line or at its start.
_MARKUP = re.compile(r"[\\`*~<>\[\]&|@#\n\r]|(?<![^\W_])_|_(?![^\W_])|://|www\.|^\s|^[-+=]|^\d+[.)]\s", re.I)


def publish(summary: Summary, dest: str) -> None:
    centres = [centre._asdict() for centre in filter(None, [*summary.centres, summary.overall])]
    _table(centres, key="nmi-by-centre", description="NMI before and after, by centre")
    failures = [{"slide": row.slide_id, "reason": row.reason} for row in summary.failures[:_FAILURES_LISTED]]
    description = f"{len(failures)} of {len(summary.failures)} failed slides; `stainops status` lists all"
    _table(failures, key="failed-slides", description=description)
    for drift in summary.drifts:
        resource = {"prefect.resource.id": f"stainops.centre.{drift.centre}", "stainops.dataset": dest}
        emit_event(DRIFT_EVENT, resource, payload=asdict(drift))


def causes(lacking: str, failures: Mapping[str, str]) -> list[str]:
    """A sentence on the slides that a later stage has failed, if there are any."""
    first = [f"{slide_id}: {reason}" for slide_id, reason in failures.items()][:1]
    return [f"{len(failures)} slides have no {lacking}, such as {cause}" for cause in first]


def final_state(summary: Summary, later_faults: Sequence[str]) -> State[Any]:
    if summary.succeeded and not later_faults:
        return Completed(message=summary.headline)
    failed = [f"{row.slide_id}: {row.reason}" for row in summary.failures[:_FAILURES_NAMED]]
    message = ". ".join(filter(None, [summary.headline, *failed, summary.unsaved, *later_faults]))
    return Failed(name="SlidesFailed" if summary.failures else "Failed", message=message)


def literal(text: str) -> str:
    """Markdown that shows as `text`, on one line. Ordinary names stay as they are."""
    if not _MARKUP.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def _table(rows: list[dict[str, Any]], key: str, description: str) -> None:
    """Prefect's UI renders a table's cells as Markdown."""
    cells = [{name: literal(v) if isinstance(v, str) else v for name, v in row.items()} for row in rows]
    create_table_artifact(cells, key=key, description=description)


@contextmanager
def logging_to_prefect() -> Iterator[None]:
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


def _is_informative(record: logging.LogRecord) -> bool:
    """Prefect follows any failed state, even a chosen one, with an "unexpected exception" of its own."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, FailedRun) and str(record.msg).startswith("Engine execution exited"))
