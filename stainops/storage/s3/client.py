"""The S3 backend, on botocore's plain client.

botocore costs half the CPU time of s3fs and, unlike obstore, survives a fork. Its exceptions are translated
into built-in ones, which tell `retry.request` whether to retry and tell the user what to do. Content that is
given in parts is never joined as a whole, because that copy would cost as much as the sending.
"""

import base64
import errno
import io
import uuid
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, chain
from typing import Any, cast

from stainops.errors import MissingError, StorageError
from stainops.storage.backend import Backend, Buffer, OnError, Stat, require_usable_whole
from stainops.storage.retry import TRANSIENT_STATUS, Throttled, request
from stainops.storage.s3.access import Access, store_name
from stainops.storage.s3.connection import connect, is_aws

PART_SIZE = 32 << 20  # S3 accepts 10,000 parts, so an object can have 320 GB.
COPY_SIZE = 1 << 30  # S3 can copy 5 GB at once, but sends no response until it has finished.
_WHOLE_CHECKSUMS = ("SHA256", "SHA1", "CRC64NVME", "CRC32C", "CRC32")

_THROTTLING_WORDS = ("slowdown", "throttl", "requestlimit", "toomanyrequests", "reduce your request rate")
_TRANSIENT_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "BadDigest"}

_EXPIRED = "the session token has expired; log in again, or use a profile or role, which renews itself"
_WRONG_REGION = "the bucket is in another region; set {prefix}REGION"
_ADVICE_BY_CODE = {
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


@dataclass(frozen=True)
class S3(Backend):
    """The backend for Amazon S3 and compatible stores. A path is "bucket/key"."""

    access: Access

    @property
    def endpoint(self) -> str | None:
        url = self.access.endpoint_url or connect(self.access).client.meta.endpoint_url
        return None if is_aws(url) else store_name(url)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        span = str(start) if start < 0 else f"{start}-{'' if stop is None else stop - 1}"
        try:
            response = self._call("get_object", path, **({} if span == "0-" else {"Range": f"bytes={span}"}))
        except OSError as error:
            if _status_of(error) == 416:  # The object ends before the range starts.
                return b""
            raise
        with self._translate_errors(), closing(response["Body"]) as body:
            if span != "0-" and "ContentRange" not in response:
                require_usable_whole(start, response.get("ContentLength"))
            return body.read()[:stop]

    def write(self, path: str, parts: Sequence[Buffer], *, exclusive: bool) -> None:
        condition = {"IfNoneMatch": "*"} if exclusive else {}
        self._call("put_object", path, **self._body(parts), **self._encryption, **condition)

    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        groups = _regroup(chunks, PART_SIZE)
        first = next(groups)
        if sum(map(len, first)) < PART_SIZE:
            request("write", f"s3://{path}", lambda: self.write(path, first, exclusive=False))
        else:
            parts = (group for group in chain([first], groups) if any(map(len, group)))
            self._multipart_upload(path, "upload_part", ({"parts": group} for group in parts))

    def copy(self, path: str, target: str, size: int) -> None:
        source = _address(path)
        if size <= COPY_SIZE:
            self._call("copy_object", target, CopySource=source, **self._encryption)
            return
        spans = (f"bytes={start}-{min(start + COPY_SIZE, size) - 1}" for start in range(0, size, COPY_SIZE))
        parts = ({"CopySource": source, "CopySourceRange": span} for span in spans)
        self._multipart_upload(target, "upload_part_copy", parts)

    def delete(self, path: str) -> None:
        self._call("delete_object", path)

    def stat(self, path: str) -> Stat | None:
        if "/" not in path:
            return None
        head = self._head(path)
        return _stat(path, head["ContentLength"], head)

    def checksum(self, path: str) -> str | None:
        """Return the first that exists of an MD5 ETag, a whole-object checksum and a multipart ETag."""
        head = self._head(path, ChecksumMode="ENABLED")
        # Under KMS or a customer's key, an ETag looks like an MD5 but is not derived from the content.
        is_encrypted = "kms" in head.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in head
        digest, _, parts = head.get("ETag", "").strip('"').lower().partition("-")
        is_content_hash = len(digest) == 32 and not is_encrypted
        if is_content_hash and not parts:
            return f"md5:{digest}"
        for kind in _WHOLE_CHECKSUMS:
            value = head.get(f"Checksum{kind}", "")
            if value and "-" not in value and head.get("ChecksumType") != "COMPOSITE":
                return f"{kind.lower()}:{base64.b64decode(value).hex()}"
        return f"parts-{parts}:{digest}" if is_content_hash else None

    def files(self, folder: str, *, deep: bool, on_error: OnError | None) -> Iterator[Stat]:
        bucket, _, prefix = f"{folder}/".partition("/")
        query = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        while True:
            page = request("list", f"s3://{folder}", lambda: self._call("list_objects_v2", bucket, **query))
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # Web consoles create such keys to mark folders.
                    yield _stat(f"{bucket}/{item['Key']}", item["Size"], item)
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _head(self, path: str, **parameters: str) -> dict[str, Any]:
        """Return an object's headers. If that is refused, raise the more informative error of a GET."""
        try:
            return self._call("head_object", path, **parameters)
        except OSError as error:
            if _status_of(error) in (400, 403):  # Only a GET's response has a body that gives the cause.
                self.read(path, 0, 1)
                raise ConnectionError(str(error)) from error  # The GET worked, so the error was transient.
            raise

    def _multipart_upload(self, path: str, operation: str, parts: Iterable[dict[str, Any]]) -> None:
        """Upload or copy an object in parts, passing each part's parameters to `operation`.

        The object appears only with the last request, and a failure leaves no parts behind.
        """

        def call(operation: str, parts: Sequence[Buffer] = (), **parameters: Any) -> dict[str, Any]:
            def attempt() -> dict[str, Any]:
                return self._call(operation, path, **parameters, **(self._body(parts) if parts else {}))

            return request("write", f"s3://{path}", attempt)

        with_crc = operation == "upload_part" and connect(self.access).sends_checksums
        options: dict[str, Any] = self._encryption | ({"ChecksumAlgorithm": "CRC32"} if with_crc else {})
        marker, uploaded = {"upload": uuid.uuid4().hex}, []
        upload = call("create_multipart_upload", Metadata=marker, **options)["UploadId"]
        try:
            for number, part in enumerate(parts, 1):
                response = call(operation, UploadId=upload, PartNumber=number, **part)
                response = response.get("CopyPartResult", response)
                names = ("ETag", "ChecksumCRC32") if with_crc else ("ETag",)
                uploaded.append({"PartNumber": number} | {n: response[n] for n in names if n in response})
            try:
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": uploaded})
            except MissingError:
                # The upload was either completed by a request whose response was lost, or aborted by
                # someone else. The object carries our marker only in the first case.
                if list(call("head_object")["Metadata"].values()) != list(marker.values()):
                    raise
        except BaseException:
            with suppress(StorageError):
                call("abort_multipart_upload", UploadId=upload)
            raise

    def _body(self, parts: Sequence[Buffer]) -> dict[str, Any]:
        """Return the request parameters that send the parts, with their CRC32 if checksums are enabled."""
        if not connect(self.access).sends_checksums:
            return {"Body": _PartsReader(parts)}
        from imagecodecs import deflate_crc32  # It is eight times as fast as zlib's.

        crc = reduce(lambda crc, part: deflate_crc32(cast(bytes, part), crc), parts, 0)
        return {"Body": _PartsReader(parts), "ChecksumCRC32": base64.b64encode(crc.to_bytes(4)).decode()}

    @property
    def _encryption(self) -> dict[str, str]:
        """The request parameters that encrypt a new object with the access's KMS key, if it has one."""
        key = self.access.kms_key
        return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {}

    def _call(self, operation: str, path: str, **parameters: Any) -> dict[str, Any]:
        """Make one request by botocore's name for the operation, without retrying."""
        if self.access.requester_pays:
            parameters["RequestPayer"] = "requester"
        with self._translate_errors():
            return getattr(connect(self.access).client, operation)(**_address(path), **parameters)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn botocore's exceptions into the built-in ones that `retry.request` understands."""
        from botocore import exceptions, parsers
        from urllib3.exceptions import HTTPError

        signed = connect(self.access).credentials is not None
        try:
            yield
        except exceptions.ClientError as error:
            raise _builtin_error(error.response, self.access, signed) from error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            parsers.ResponseParserError,
            HTTPError,
        ) as error:
            raise ConnectionError(str(error)) from error


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key} if key else {"Bucket": bucket}


def _stat(path: str, size: int, response: dict[str, Any]) -> Stat:
    etag = response.get("ETag", "").strip('"')
    return Stat(path, size, f"{size}-{etag}")


def _status_of(error: OSError) -> int | None:
    """Return the HTTP status behind an error that `S3._translate_errors` raised, or None."""
    response = getattr(error.__cause__, "response", None)
    return response["ResponseMetadata"].get("HTTPStatusCode") if isinstance(response, dict) else None


def _builtin_error(response: dict[str, Any], access: Access, signed: bool) -> OSError:
    """Return the built-in exception that corresponds to an S3 error response, without any secrets."""
    status = response["ResponseMetadata"].get("HTTPStatusCode")
    code, message = (response.get("Error", {}).get(name) or "" for name in ("Code", "Message"))
    detail = code if message in ("", code) else f"{code}: {message}"
    for secret in filter(None, access.keys or ()):
        detail = detail.replace(secret, "…")
    # The response to a HEAD has no body, so its code is only the status.
    if status == 429 or code == "503" or any(word in detail.lower() for word in _THROTTLING_WORDS):
        return Throttled(f"the store keeps throttling requests ({detail}); use fewer workers, and run again")
    if status in TRANSIENT_STATUS or code in _TRANSIENT_CODES:
        return ConnectionError(detail)
    if code == "NoSuchBucket":
        return FileNotFoundError(errno.ENXIO, detail)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, detail)
    if status == 412:
        return FileExistsError(errno.EEXIST, detail)
    return OSError(_explain_refusal(status, code, detail, access, signed))


def _explain_refusal(status: int, code: str, detail: str, access: Access, signed: bool) -> str:
    """Return a message that gives the cause of a permanent S3 error, and what to do about it."""
    how_to_pay = f"set {access.variable('REQUESTER_PAYS')}=1"
    if code in _ADVICE_BY_CODE:
        return _ADVICE_BY_CODE[code].format(prefix=access.variable(""))
    if "requesterpays" in detail.lower().replace(" ", ""):
        return f"the bucket is requester pays; give credentials, and {how_to_pay} to accept the charges"
    if "kms" in detail.lower():
        return f"its KMS key cannot be used ({detail}); allow kms:Decrypt, and kms:GenerateDataKey to write"
    if "checksum" in detail.lower() or code == "XAmzContentSHA256Mismatch":
        return f"the store refuses checksums ({detail}); set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
    if status not in (401, 403):
        return detail
    if not signed:
        why = f"sent ({access.variable('ANONYMOUS')} is set)" if access.anonymous else "found"
        return _ANONYMOUS.format(why=why)
    # AWS gives the same error for a requester-pays bucket as for any other denied request.
    payment_hint = "" if access.requester_pays else f", or {how_to_pay} if the bucket is requester pays"
    return f"permission denied ({detail}); check the credentials and their privileges{payment_hint}"


class _PartsReader(io.RawIOBase):
    """A seekable, read-only file over several buffers.

    A read joins small buffers, because each read becomes one system call and at least one packet.
    """

    def __init__(self, parts: Sequence[Buffer]) -> None:
        self._parts = [memoryview(part) for part in parts]
        self._starts = [0, *accumulate(map(len, parts))]
        self._position = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = len(self) if size < 0 else min(self._position + size, len(self))
        views = []
        while self._position < stop:
            index = bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            views.append(self._parts[index][self._position - start : stop - start])
            self._position += len(views[-1])
        return b"".join(views)


def _regroup(chunks: Iterable[Buffer], size: int) -> Iterator[list[memoryview]]:
    """Yield the chunks' bytes in groups of exactly `size` bytes, and then a smaller or empty last group."""
    group: list[memoryview] = []
    room = size
    for chunk in chunks:
        rest = memoryview(bytes(chunk))  # This copies only a buffer that its producer could still change.
        while len(rest) >= room:
            yield [*group, rest[:room]]
            group, rest, room = [], rest[room:], size
        group.append(rest)
        room -= len(rest)
    yield group
