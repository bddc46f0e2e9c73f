"""S3, through botocore's plain client. It costs half the CPU of s3fs, and unlike obstore survives a fork."""

import base64
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

from stainops.errors import MissingError, StorageError
from stainops.storage import aws
from stainops.storage.access import Access, store_name
from stainops.storage.backend import Backend, Buffer, OnError, Stat
from stainops.storage.buffers import Joined, regrouped
from stainops.storage.refusals import interpreted, status_of
from stainops.storage.retrying import request

PART_SIZE = 32 << 20  # S3 takes 10,000 parts, so 320 GB
COPY_SIZE = 1 << 30  # S3 copies up to 5 GB at once, but is silent for as long as that takes
_WHOLE_CHECKSUMS = ("SHA256", "SHA1", "CRC64NVME", "CRC32C", "CRC32")


@dataclass(frozen=True)
class S3(Backend):
    access: Access

    @property
    def endpoint(self) -> str | None:
        url = self.access.endpoint_url or aws.connection(self.access).client.meta.endpoint_url
        return None if aws.is_aws(url) else store_name(url)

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

        checked = operation == "upload_part" and aws.connection(self.access).sends_checksums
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
        if not aws.connection(self.access).sends_checksums:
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
            answer: dict[str, Any] = getattr(aws.connection(self.access).client, operation)(
                **_address(path), **parameters
            )
        return answer

    def _interpreted(self) -> AbstractContextManager[None]:
        return interpreted(self.access, signed=aws.connection(self.access).credentials is not None)


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key} if key else {"Bucket": bucket}


def _stat(path: str, size: int, answer: dict[str, Any]) -> Stat:
    etag = answer.get("ETag", "").strip('"')
    return Stat(path, size, f"{size}-{etag}")
