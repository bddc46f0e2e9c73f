"""Retry storage requests that fail for a transient cause, and turn other failures into `StorageError`."""

import errno
import re
import sys
from collections.abc import Callable

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from stainops.errors import MissingError, StainopsError, StorageError
from stainops.storage.backend import T

ATTEMPTS = 9
"""The number of times that a request is tried, unless the store is only throttling it."""
TIME_LIMIT = 180
"""The number of seconds after which a request is no longer retried, even if it is only throttled."""
TRANSIENT_STATUS = {408, 429, 500, 502, 503, 504}
_TRANSIENT_ERRNO = {errno.EAGAIN, errno.EINTR, errno.ESTALE}


class Throttled(ConnectionError):  # noqa: N818
    """The store is working, but asks for fewer requests."""


def request(action: str, url: str, call: Callable[[], T]) -> T:
    """Return `call()`, retrying transient errors with exponential backoff.

    A final failure is raised as a `StorageError` that reads "cannot `action` `url`: cause".
    """
    try:
        return Retrying(
            retry=retry_if_exception(_is_transient),
            wait=wait_random_exponential(multiplier=0.05, max=5),
            stop=_should_give_up,
            reraise=True,
        )(call)
    except StainopsError:
        raise
    except Exception as error:  # noqa: BLE001 - each fsspec backend has exceptions of its own
        raise storage_error(action, url, error) from None


def storage_error(action: str, url: str, error: Exception) -> StorageError:
    """Return the `StorageError` that explains a backend's exception to the user, without any secrets."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        what = "its bucket" if error.errno == errno.ENXIO else "it"
        return MissingError(f"cannot {action} {url}: {what} does not exist")
    if isinstance(error, PermissionError):
        return StorageError(f"cannot {action} {url}: permission denied")
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    # Remove secrets: the URL of an endpoint or a proxy may hold a login, and a link may be signed.
    cause = re.sub(r"(?<=://)\S*@|[^\s/:]+:[^\s/]\S*@|(?<=[?&]sig=)[^&\s]+", "", cause)
    return StorageError(f"cannot {action} {url}: {cause}")


def http_status(error: object) -> int | None:
    """Return the HTTP status of an exception from aiohttp, Azure or gcsfs, or None if it has none."""
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _should_give_up(state: RetryCallState) -> bool:
    error = state.outcome and state.outcome.exception()
    throttled = isinstance(error, Throttled) or http_status(error) == 429
    elapsed = state.seconds_since_start or 0
    return elapsed > TIME_LIMIT or (state.attempt_number >= ATTEMPTS and not throttled)


def _is_transient(error: BaseException) -> bool:
    # aiohttp is slow to import, and cannot have raised the error unless it is already imported.
    aiohttp = sys.modules.get("aiohttp")
    connection_errors = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) if aiohttp else ()
    return (
        isinstance(error, (ConnectionError, TimeoutError, *connection_errors))
        or http_status(error) in TRANSIENT_STATUS
        or getattr(error, "errno", None) in _TRANSIENT_ERRNO
    )
