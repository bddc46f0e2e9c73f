"""Which storage errors pass by themselves, and what to tell the user about those that do not."""

import errno
import re
import sys
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from stainops.errors import MissingError, StainopsError, StorageError

T = TypeVar("T")

ATTEMPTS = 9
PATIENCE = 180  # seconds: the longest that a request is tried, and how long throttling is waited out
PASSING_STATUS = {408, 429, 500, 502, 503, 504}
_PASSING_ERRNO = {errno.EAGAIN, errno.EINTR, errno.ESTALE}


class Throttled(ConnectionError):  # noqa: N818
    """The store is well, and asks for fewer requests."""


def request(action: str, url: str, call: Callable[[], T]) -> T:
    """Make one storage request, with backoff while it fails for a passing cause."""
    try:
        return Retrying(
            retry=retry_if_exception(_passes),
            wait=wait_random_exponential(multiplier=0.05, max=5),
            stop=_is_hopeless,
            reraise=True,
        )(call)
    except StainopsError:
        raise
    except Exception as error:  # noqa: BLE001 - each fsspec backend has exceptions of its own
        raise storage_error(action, url, error) from None


def storage_error(action: str, url: str, error: Exception) -> StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        what = "its bucket" if error.errno == errno.ENXIO else "it"
        return MissingError(f"cannot {action} {url}: {what} does not exist")
    if isinstance(error, PermissionError):
        return StorageError(f"cannot {action} {url}: permission denied")
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    # An endpoint or a proxy may be given with a login, and a link may be signed.
    cause = re.sub(r"(?<=://)\S*@|[^\s/:]+:[^\s/]\S*@|(?<=[?&]sig=)[^&\s]+", "", cause)
    return StorageError(f"cannot {action} {url}: {cause}")


def _is_hopeless(state: RetryCallState) -> bool:
    error = state.outcome and state.outcome.exception()
    throttled = isinstance(error, Throttled) or http_status(error) == 429
    return (state.seconds_since_start or 0) > PATIENCE or (state.attempt_number >= ATTEMPTS and not throttled)


def _passes(error: BaseException) -> bool:
    aiohttp = sys.modules.get("aiohttp")  # slow to import, and it raises nothing unless it has been
    broken = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) if aiohttp else ()
    return (
        isinstance(error, (ConnectionError, TimeoutError, *broken))
        or http_status(error) in PASSING_STATUS
        or getattr(error, "errno", None) in _PASSING_ERRNO
    )


def http_status(error: object) -> int | None:
    """Wherever aiohttp, Azure or gcsfs keeps it."""
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)
