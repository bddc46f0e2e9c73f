"""What an S3 store means by a refusal: wait, try again, or tell the user the cause and the cure."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stainops.storage.access import Access
from stainops.storage.retrying import PASSING_STATUS, Throttled

_THROTTLING = ("slowdown", "throttl", "requestlimit", "toomanyrequests", "reduce your request rate")
_PASSING = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "BadDigest"}

_EXPIRED = "the session token has expired; log in again, or use a profile or role, which renews itself"
_WRONG_REGION = "the bucket is in another region; set {own}REGION"
_CAUSES = {
    "InvalidObjectState": "it is archived in cold storage; restore it with `aws s3api restore-object`",
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": "the session token is not valid; check that it belongs to the access key",
    "RequestTimeTooSkewed": "this machine's clock is too far from the store's; set it, as with NTP",
    "InvalidAccessKeyId": "the store does not know the access key; check the credentials and the endpoint",
    "SignatureDoesNotMatch": "the secret key is wrong; check the credentials",
    "AuthorizationHeaderMalformed": _WRONG_REGION,
    "PermanentRedirect": _WRONG_REGION,
}
_ANONYMOUS = (
    "permission denied to an anonymous request, as no credentials were {why}; set AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or AWS_EC2_METADATA_DISABLED=false for an EC2 instance role"
)


@contextmanager
def interpreted(access: Access, *, signed: bool) -> Iterator[None]:
    """Turn botocore's exceptions into the built-in ones that `retrying` knows."""
    from botocore import exceptions, parsers
    from urllib3.exceptions import HTTPError

    try:
        yield
    except exceptions.ClientError as error:
        raise _meaning(error.response, access, signed) from error
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
        HTTPError,
    ) as error:
        raise ConnectionError(str(error)) from error


def status_of(error: OSError) -> int | None:
    """The HTTP status behind an error that `interpreted` raised."""
    response = getattr(error.__cause__, "response", None)
    return response["ResponseMetadata"].get("HTTPStatusCode") if isinstance(response, dict) else None


def _meaning(response: dict[str, Any], access: Access, signed: bool) -> OSError:
    status = response["ResponseMetadata"].get("HTTPStatusCode")
    code, message = (response.get("Error", {}).get(name) or "" for name in ("Code", "Message"))
    said = code if message in ("", code) else f"{code}: {message}"
    for secret in filter(None, access.keys or ()):
        said = said.replace(secret, "…")
    # The answer to a HEAD has no body, so its code is only the status.
    if status == 429 or code == "503" or any(word in said.lower() for word in _THROTTLING):
        return Throttled(f"the store keeps throttling requests ({said}); use fewer workers, and run again")
    if status in PASSING_STATUS or code in _PASSING:
        return ConnectionError(said)
    if code == "NoSuchBucket":
        return FileNotFoundError(errno.ENXIO, said)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, said)
    if status == 412:
        return FileExistsError(errno.EEXIST, said)
    return OSError(_cause(status, code, said, access, signed))


def _cause(status: int, code: str, said: str, access: Access, signed: bool) -> str:
    pay = f"set {access.variable('REQUESTER_PAYS')}=1"
    if code in _CAUSES:
        return _CAUSES[code].format(own=access.variable(""))
    if "requesterpays" in said.lower().replace(" ", ""):
        return f"the bucket is requester pays; give credentials, and {pay} to accept the charges"
    if "kms" in said.lower():
        return f"its KMS key cannot be used ({said}); allow kms:Decrypt, and kms:GenerateDataKey to write"
    if "checksum" in said.lower() or code == "XAmzContentSHA256Mismatch":
        return f"the store refuses checksums ({said}); set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
    if status not in (401, 403):
        return said
    if not signed:
        why = f"sent ({access.variable('ANONYMOUS')} is set)" if access.anonymous else "found"
        return _ANONYMOUS.format(why=why)
    # AWS refuses someone who has not agreed to pay in the same words as anyone else.
    unpaid = "" if access.requester_pays else f", or {pay} if the bucket is requester pays"
    return f"permission denied ({said}); check the credentials and their privileges{unpaid}"
