"""A timeout that ends a worker process which hangs, so that a hang is handled like a crash.

It uses faulthandler's timer, which does not need the GIL and so fires even while a codec is stuck in C.
"""

import faulthandler
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")

_STDERR = 2
_watching = False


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
