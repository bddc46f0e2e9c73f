"""Keep report.html up to date after `stainops tiles` and `stainops embed`.

The report states the index and the encoders in its method, and says whether the index's target is confounded.
The package `tiles` cannot import the report, so the public `write_tiles` is completed here.
"""

import functools
import logging
import os
from typing import Any

from stainops.errors import StorageError
from stainops.report.page import write_report
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.tiles import indexer
from stainops.tiles.summary import IndexSummary

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # A run that goes on changing the slides will write the report itself when it ends.


def refresh_report(dataset: Dataset) -> None:
    """Write the report without holding the dataset's lease. If it cannot be written, a warning is logged."""
    try:
        rows = current_rows(dataset)
        for _ in range(_ATTEMPTS):
            write_report(dataset, written := rows)
            # A slide that was forgotten in the meantime must not come back with this report.
            if (rows := current_rows(dataset)) == written:
                return
    except StorageError as error:
        log.warning("The report is out of date, and `stainops report` writes it again: %s", error)


@functools.wraps(indexer.write_tiles)
def write_tiles(dest: str | os.PathLike[str], **values: Any) -> IndexSummary:
    result = indexer.write_tiles(dest, **values)
    refresh_report(Dataset.open(dest))
    return result
