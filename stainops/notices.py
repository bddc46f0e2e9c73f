"""Notices tell the user of something that deserves a look but does not stop a command.

Any code may call `notify`. A command that returns its notices, or shows them at a time of its own choosing,
does its work inside `collect_notices`. Anywhere else, a notice is logged at once as a warning.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

Counting = Callable[[int, int], None]
"""A progress callback. It is given the number of items that are done, and their total."""

_MOST_OF_A_KIND = 20
_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def notify(notice: str) -> None:
    if (notices := _collected.get()) is None:
        log.warning("%s", notice)
    else:
        notices.append(notice)


def notify_each(notices: Sequence[str], kind: str) -> None:
    """Give many notices of one kind. The end of a long list is summed up as "N more `kind`"."""
    if (rest := len(notices) - _MOST_OF_A_KIND) > 1:
        notices = [*notices[:_MOST_OF_A_KIND], f"{rest:,} more {kind}"]
    for notice in notices:
        notify(notice)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Yield a list that gathers the notices which this thread gives inside the block."""
    notices: list[str] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)
