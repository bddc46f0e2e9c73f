"""Which storage errors pass by themselves, and what to tell the user about those that do not."""

import errno
import re
from collections.abc import Callable
from typing import TypeVar

from tenacity import (
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)

from stainops.errors import MissingError, StorageError

T = TypeVar("T")

ATTEMPTS = 9
_PASSING_STATUS = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "BadDigest"}
_PASSING_ERRNO = {errno.EAGAIN, errno.EINTR, errno.ESTALE}


def request(action: str, url: str, call: Callable[[], T]) -> T:
    """Make one storage request, with backoff while it fails for a passing cause."""
    try:
        return Retrying(
            retry=retry_if_exception(_passes),
            wait=wait_random_exponential(multiplier=0.05, max=5),
            stop=stop_after_attempt(ATTEMPTS) | stop_after_delay(180),
            reraise=True,
        )(call)
    except (FileNotFoundError, NotADirectoryError) as error:
        what = "its bucket" if _code(error) == "NoSuchBucket" else "it"
        raise MissingError(f"cannot {action} {url}: {what} does not exist") from None
    except PermissionError as error:
        hint = "; check the credentials" if _response(error) else ""
        raise StorageError(f"cannot {action} {url}: permission denied{hint}") from None
    except Exception as error:  # noqa: BLE001 - each fsspec backend has exceptions of its own
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = re.sub(r"://\S*@", "://", cause)  # an endpoint or a proxy may be given with a login
        raise StorageError(f"cannot {action} {url}: {cause}") from None


def already_exists(error: OSError) -> bool:
    return isinstance(error, FileExistsError) or _code(error) == "PreconditionFailed"


def _passes(error: BaseException) -> bool:
    from aiohttp import ClientConnectionError, ClientPayloadError
    from botocore import exceptions, parsers

    if response := _response(error):
        return response["ResponseMetadata"].get("HTTPStatusCode") in _PASSING_STATUS or (
            _code(error) in _PASSING_CODES
        )
    broken_connection = (
        ConnectionError,
        TimeoutError,
        ClientConnectionError,
        ClientPayloadError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )
    return (
        isinstance(error, broken_connection)
        or getattr(error, "status", None) in _PASSING_STATUS
        or getattr(error, "errno", None) in _PASSING_ERRNO
    )


def _response(error: BaseException) -> dict[str, dict[str, object]] | None:
    """The S3 server's answer, which s3fs keeps as the cause of the OSError it raises."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) and "ResponseMetadata" in response else None


def _code(error: BaseException) -> object:
    return (_response(error) or {}).get("Error", {}).get("Code")
