"""The backends for stores that are reached through fsspec, such as gs://, https:// and az://.

`Remote` works with any fsspec file system. `Google`, `Azure` and `Web` add what their stores need beyond
that, and `remote_backend` chooses among them.
"""

import base64
import importlib
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import Any

import fsspec
from fsspec.asyn import sync

from stainops.storage.backend import Backend, Buffer, OnError, Stat, require_usable_whole
from stainops.storage.retry import http_status, request

GOOGLE_PROTOCOLS = ("gs", "gcs")
AZURE_PROTOCOLS = ("az", "abfs", "abfss")


@dataclass(frozen=True)
class Remote(Backend):
    """The backend for one bucket or server of any fsspec protocol."""

    protocol: str
    host: str
    """The first component of every path: a bucket, a server, or Azure's container@account."""

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if start < 0:  # Some stores, such as Azure, cannot count a range from the end.
            start = max(self._fs.size(self._url(path)) + start, 0)
        try:
            return self._fetch(self._url(path), start, stop)
        except Exception as error:
            if http_status(error) == 416:  # The object ends before the range starts.
                return b""
            raise

    def write(self, path: str, parts: Sequence[Buffer], *, exclusive: bool) -> None:
        if exclusive and self._fs.isfile(self._url(path)):  # Some stores ignore mode="create".
            raise FileExistsError(path)
        self._fs.pipe_file(self._url(path), b"".join(parts), mode="create" if exclusive else "overwrite")

    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        # A temporary file is used, because fsspec's streams commit partial content when they are dropped.
        with tempfile.NamedTemporaryFile() as spool:
            spool.writelines(chunks)
            spool.flush()
            request("write", self._url(path), lambda: self._fs.put_file(spool.name, self._url(path)))

    def copy(self, path: str, target: str, size: int) -> None:
        self._fs.cp_file(self._url(path), self._url(target))

    def delete(self, path: str) -> None:
        self._fs.rm_file(self._url(path))

    def stat(self, path: str) -> Stat | None:
        info = self._fs.info(self._url(path))
        return _stat(path, info) if info["type"] == "file" else None

    def checksum(self, path: str) -> str | None:
        return None  # If the store has a checksum, the listing has already given it.

    def files(self, folder: str, *, deep: bool, on_error: OnError | None) -> Iterator[Stat]:
        url = self._url(folder)
        root = self._fs._strip_protocol(url).rstrip("/") + "/"
        if deep:  # adlfs returns a list instead of a dict if the path is a file.
            found = tree.values() if isinstance(tree := self._fs.find(url, detail=True), dict) else []
        else:
            found = self._fs.ls(url, detail=True)
        for info in found:
            if info["type"] == "file" and info["name"].startswith(root) and not info["name"].endswith("/"):
                yield _stat(f"{folder}/{info['name'].removeprefix(root)}", info)

    def _fetch(self, url: str, start: int, stop: int | None) -> bytes:
        return self._fs.cat_file(url, start=start or None, end=stop)

    def _url(self, path: str) -> str:
        return f"{self.protocol}://{path}"

    def _filesystem_class(self) -> Any:
        return fsspec.get_filesystem_class(self.protocol)

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        return _filesystem(self._filesystem_class(), self._url(self.host), os.getpid())


@dataclass(frozen=True)
class Web(Remote):
    """The backend for one HTTP server."""

    def _fetch(self, url: str, start: int, stop: int | None) -> bytes:
        if not start and stop is None:
            return super()._fetch(url, start, stop)

        # aiohttp calls this before it reads the body, so a large file is refused without downloading it.
        async def check(response: Any) -> None:
            if response.status == HTTPStatus.OK:
                require_usable_whole(start, response.content_length)

        return self._fs.cat_file(url, start=start, end=stop, raise_for_status=check)[:stop]


@dataclass(frozen=True)
class Google(Remote):
    """The backend for one bucket of Google Cloud Storage."""

    def _filesystem_class(self) -> Any:
        # By default gcsfs gives fsspec an experimental subclass, whose gRPC calls no emulator answers.
        return importlib.import_module("gcsfs.core").GCSFileSystem


@dataclass(frozen=True)
class Azure(Remote):
    """The backend for one container of Azure Blob Storage."""

    @property
    def endpoint(self) -> str:
        """The name of the storage account. A container's name is unique only within its account."""
        return str(self._fs.service_client.account_name)

    def copy(self, path: str, target: str, size: int) -> None:
        super().copy(path, target, size)  # Azure copies asynchronously, so this only starts the copy.
        blob = self._fs.service_client.get_blob_client(*self._fs.split_path(self._url(target))[:2])
        while (copy := sync(self._fs.loop, blob.get_blob_properties).copy).status == "pending":
            time.sleep(0.2)
        if copy.status != "success":
            raise OSError(f"the copy has {copy.status}: {copy.status_description}")

    def _filesystem_class(self) -> Any:
        return _literal_azure_class()


_BACKENDS: dict[str, type[Remote]] = {
    **dict.fromkeys(("http", "https"), Web),
    **dict.fromkeys(GOOGLE_PROTOCOLS, Google),
    **dict.fromkeys(AZURE_PROTOCOLS, Azure),
}


def remote_backend(protocol: str, path: str) -> Remote:
    """Return the backend for the bucket or server that holds a path of this protocol."""
    return _BACKENDS.get(protocol, Remote)(protocol, path.partition("/")[0])


@cache
def _literal_azure_class() -> Any:
    """Return a subclass of adlfs's file system that takes blob names literally.

    adlfs parses a path as a URL, and would treat `a#1.svs` and `a#2.svs` as one blob named `a`.
    """

    def strip_protocol(_: type, url: str) -> str:
        if url.startswith(tuple(f"{protocol}://" for protocol in AZURE_PROTOCOLS)):
            url = url.partition("://")[2]
        host, slash, key = url.lstrip("/").partition("/")
        return host.partition("@")[0] + slash + key

    base = fsspec.get_filesystem_class("az")
    return type(base.__name__, (base,), {"_strip_protocol": classmethod(strip_protocol)})


@cache
def _filesystem(cls: Any, url: str, pid: int) -> fsspec.AbstractFileSystem:
    """Return a client, cached per process: one inherited through a fork would share its parent's sockets."""
    return cls(skip_instance_cache=True, use_listings_cache=False, **cls._get_kwargs_from_urls(url))


def _stat(path: str, info: dict[str, Any]) -> Stat:
    size = info["size"] or 0
    tags = (info.get(name) for name in ("ETag", "etag", "generation", "Last-Modified", "mtime", "created"))
    tag = str(next(filter(None, tags), "")).strip('"')
    return Stat(path, size, f"{size}-{tag}", _checksum(info))


def _checksum(info: dict[str, Any]) -> str | None:
    """Return the checksum in Azure's or Google's metadata of a file as "kind:value", or None."""
    with suppress(KeyError, TypeError):
        return f"md5:{bytes(info['content_settings']['content_md5']).hex()}"  # Azure
    for kind, name in (("md5", "md5Hash"), ("crc32c", "crc32c")):  # Google
        if info.get(name):
            return f"{kind}:{base64.b64decode(info[name]).hex()}"
    return None
