"""A worker process that falls silent ends itself, so that a hang is handled like a crash.

faulthandler's timer needs no GIL, and so also fires while a codec is stuck in C.
"""

import faulthandler
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")

_STDERR = 2
_watching = False


def watched(seconds: float, function: Callable[..., R], /, *arguments: Any, **options: Any) -> R:
    """Call `function`, and end this process if it outlasts `seconds`."""
    global _watching
    _watching = True
    allow(seconds)
    try:
        return function(*arguments, **options)
    finally:
        _watching = False
        faulthandler.cancel_dump_traceback_later()


def allow(seconds: float) -> None:
    """From work that is getting on: start the count again. Inline, nothing is counted."""
    if _watching:
        faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
