"""What a flow run's log holds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.exceptions import FailedRun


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
