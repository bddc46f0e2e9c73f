"""S3, through botocore's plain client. It costs half the CPU of s3fs, and unlike obstore survives a fork.

What an S3 store means by a refusal: wait, try again, or tell the user the cause and the cure.

Content that comes in parts, sent on without joining them: that copy costs as much as the sending.
"""

import base64
import errno
import io
import uuid
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, chain
from typing import Any

from stainops.errors import MissingError, StorageError
from stainops.storage.backend import Backend, Buffer, OnError, Stat
from stainops.storage.retry import PASSING_STATUS, Throttled, request
from stainops.storage.s3.access import Access, store_name
from stainops.storage.s3.connection import connection, is_aws

PART_SIZE = 32 << 20  # S3 takes 10,000 parts, so 320 GB
COPY_SIZE = 1 << 30  # S3 copies up to 5 GB at once, but is silent for as long as that takes
_WHOLE_CHECKSUMS = ("SHA256", "SHA1", "CRC64NVME", "CRC32C", "CRC32")


@dataclass(frozen=True)
class S3(Backend):
    access: Access

    @property
    def endpoint(self) -> str | None:
        url = self.access.endpoint_url or connection(self.access).client.meta.endpoint_url
        return None if is_aws(url) else store_name(url)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        span = str(start) if start < 0 else f"{start}-{'' if stop is None else stop - 1}"
        try:
            answer = self._call("get_object", path, **({} if span == "0-" else {"Range": f"bytes={span}"}))
        except OSError as error:
            if status_of(error) == 416:  # the object ends before the range starts
                return b""
            raise
        with self._interpreted():
            content: bytes = answer["Body"].read()
        return content

    def write(self, path: str, parts: Sequence[Buffer], *, exclusive: bool) -> None:
        condition = {"IfNoneMatch": "*"} if exclusive else {}
        self._call("put_object", path, **self._body(parts), **self._encryption, **condition)

    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        groups = regrouped(chunks, PART_SIZE)
        first = next(groups)
        if sum(map(len, first)) < PART_SIZE:
            request("write", f"s3://{path}", lambda: self.write(path, first, exclusive=False))
        else:
            parts = (group for group in chain([first], groups) if any(map(len, group)))
            self._in_parts(path, "upload_part", ({"parts": group} for group in parts))

    def copy(self, path: str, target: str, size: int) -> None:
        source = _address(path)
        if size <= COPY_SIZE:
            self._call("copy_object", target, CopySource=source, **self._encryption)
            return
        spans = (f"bytes={start}-{min(start + COPY_SIZE, size) - 1}" for start in range(0, size, COPY_SIZE))
        parts = ({"CopySource": source, "CopySourceRange": span} for span in spans)
        self._in_parts(target, "upload_part_copy", parts)

    def delete(self, path: str) -> None:
        self._call("delete_object", path)

    def stat(self, path: str) -> Stat | None:
        if "/" not in path:
            return None
        head = self._head(path)
        return _stat(path, head["ContentLength"], head)

    def checksum(self, path: str) -> str | None:
        head = self._head(path, ChecksumMode="ENABLED")
        # Under KMS or a customer's key, an ETag looks the same but says nothing of the content.
        opaque = "kms" in head.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in head
        digest, _, parts = head.get("ETag", "").strip('"').lower().partition("-")
        telling = len(digest) == 32 and not opaque
        if telling and not parts:
            return f"md5:{digest}"
        for kind in _WHOLE_CHECKSUMS:
            value = head.get(f"Checksum{kind}", "")
            if value and "-" not in value and head.get("ChecksumType") != "COMPOSITE":
                return f"{kind.lower()}:{base64.b64decode(value).hex()}"
        return f"parts-{parts}:{digest}" if telling else None

    def files(self, folder: str, *, deep: bool, on_error: OnError | None) -> Iterator[Stat]:
        bucket, _, prefix = f"{folder}/".partition("/")
        query = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        while True:
            page = request("list", f"s3://{folder}", lambda: self._call("list_objects_v2", bucket, **query))
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # a console's marker of a folder
                    yield _stat(f"{bucket}/{item['Key']}", item["Size"], item)
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _head(self, path: str, **parameters: str) -> dict[str, Any]:
        try:
            return self._call("head_object", path, **parameters)
        except OSError as error:
            if status_of(error) in (400, 403):  # only the answer to a GET has a body, which gives the cause
                self.read(path, 0, 1)
                raise ConnectionError(str(error)) from error  # it has passed
            raise

    def _in_parts(self, path: str, operation: str, parts: Iterable[dict[str, Any]]) -> None:
        """A multipart upload. Nothing shows until its last request, and a failure leaves no part behind."""

        def call(operation: str, parts: Sequence[Buffer] = (), **parameters: Any) -> dict[str, Any]:
            def attempt() -> dict[str, Any]:
                return self._call(operation, path, **parameters, **(self._body(parts) if parts else {}))

            return request("write", f"s3://{path}", attempt)

        checked = operation == "upload_part" and connection(self.access).sends_checksums
        options: dict[str, Any] = self._encryption | ({"ChecksumAlgorithm": "CRC32"} if checked else {})
        mark, receipts = {"upload": uuid.uuid4().hex}, []
        upload = call("create_multipart_upload", Metadata=mark, **options)["UploadId"]
        try:
            for number, part in enumerate(parts, 1):
                answer = call(operation, UploadId=upload, PartNumber=number, **part)
                answer = answer.get("CopyPartResult", answer)
                names = ("ETag", "ChecksumCRC32") if checked else ("ETag",)
                receipts.append({"PartNumber": number} | {n: answer[n] for n in names if n in answer})
            try:
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": receipts})
            except MissingError:  # a request whose answer was lost has completed it, or someone aborted it
                if list(call("head_object")["Metadata"].values()) != list(mark.values()):
                    raise
        except BaseException:
            with suppress(StorageError):
                call("abort_multipart_upload", UploadId=upload)
            raise

    def _body(self, parts: Sequence[Buffer]) -> dict[str, Any]:
        if not connection(self.access).sends_checksums:
            return {"Body": Joined(parts)}
        crc = reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)
        return {"Body": Joined(parts), "ChecksumCRC32": base64.b64encode(crc.to_bytes(4)).decode()}

    @property
    def _encryption(self) -> dict[str, str]:
        key = self.access.kms_key
        return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {}

    def _call(self, operation: str, path: str, **parameters: Any) -> dict[str, Any]:
        if self.access.requester_pays:
            parameters["RequestPayer"] = "requester"
        with self._interpreted():
            answer: dict[str, Any] = getattr(connection(self.access).client, operation)(
                **_address(path), **parameters
            )
        return answer

    def _interpreted(self) -> AbstractContextManager[None]:
        return interpreted(self.access, signed=connection(self.access).credentials is not None)


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key} if key else {"Bucket": bucket}


def _stat(path: str, size: int, answer: dict[str, Any]) -> Stat:
    etag = answer.get("ETag", "").strip('"')
    return Stat(path, size, f"{size}-{etag}")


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


class Joined(io.RawIOBase):
    """The parts as one file to read. A read stops at the end of a part."""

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

    def read(self, size: int = -1) -> memoryview | bytes:
        if size < 0:
            return self.readall()
        if self._position >= len(self):
            return b""
        index = bisect_right(self._starts, self._position) - 1
        view = self._parts[index][self._position - self._starts[index] :][:size]
        self._position += len(view)
        return view

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(len(self)), b""))


def regrouped(chunks: Iterable[Buffer], size: int) -> Iterator[list[memoryview]]:
    """The same bytes in groups of exactly `size`, and a last group that is smaller, or empty."""
    group: list[memoryview] = []
    room = size
    for chunk in chunks:
        rest = memoryview(bytes(chunk))  # a copy only if its maker could go on to change it
        while len(rest) >= room:
            yield [*group, rest[:room]]
            group, rest, room = [], rest[room:], size
        group.append(rest)
        room -= len(rest)
    yield group
