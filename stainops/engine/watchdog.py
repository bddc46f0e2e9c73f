"""What a running task tells the engine: that it has not hung, and how far it has come.

The timeout ends a worker process which hangs, so that a hang is handled like a crash. It uses faulthandler's
timer, which does not need the GIL and so fires even while a codec is stuck in C.
"""

import faulthandler
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

R = TypeVar("R")

_STDERR = 2
_watching = False
_on_block: ContextVar[Callable[[], None]] = ContextVar("on_block", default=lambda: None)


def call_with_timeout(seconds: float, function: Callable[..., R], /, *arguments: Any, **options: Any) -> R:
    """Call `function`, and end this process if the call takes longer than `seconds`."""
    global _watching
    _watching = True
    restart_timeout(seconds)
    try:
        return function(*arguments, **options)
    finally:
        _watching = False
        faulthandler.cancel_dump_traceback_later()


def restart_timeout(seconds: float) -> None:
    """Restart the running call's timeout with `seconds` from now. Outside a Ray worker, do nothing."""
    if _watching:
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)


def block_done() -> None:
    """Count a block of the running Dask task as finished, and restart the task's timeout.

    This raises if the engine wants the task to stop, so all work up to here must be saved.
    """
    _on_block.get()()


@contextmanager
def on_each_block(listener: Callable[[], None]) -> Iterator[None]:
    """Make `block_done` call `listener`, for the duration of the `with` statement."""
    token = _on_block.set(listener)
    try:
        yield
    finally:
        _on_block.reset(token)
