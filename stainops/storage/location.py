"""A place in storage, and the few things that stainops does with one."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import fsspec

from stainops.errors import MissingError, SetupError, StorageError
from stainops.storage import local
from stainops.storage.access import CONNECTIONS, Access, Role, filesystem
from stainops.storage.retrying import already_exists, request

T = TypeVar("T")
R = TypeVar("R")

# A login before the host; one whose password has a slash, as half of all AWS secrets do; a signed link.
# Azure's abfs://container@account holds none.
CREDENTIALS_IN_URL = r"(?<!abfs)(?<!abfss)://[^/]*@|://[^/:\[]*:(?!\d+/)[^@]*@|https?://.*\?"

_MERGE_GAP = 16 << 10  # bytes between two ranges that cost less to fetch than a second request
_MERGE_LIMIT = 16 << 20


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that mostly waits on storage, keeping the order."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, items))


@dataclass(frozen=True)
class Location:
    """A file, object, folder or prefix. It is small, picklable, and safe to use after a fork.

    A path is always taken literally, never as a glob. Passing faults are retried, and what remains
    is raised as `StorageError`.
    """

    protocol: str
    path: str
    access: Access = field(default=Access(), repr=False, compare=False)

    @classmethod
    def parse(cls, url: str | os.PathLike[str], role: Role = "source") -> Self:
        """From a path or fsspec URL. `role` selects the credentials."""
        text = os.fspath(url)
        if not text:
            raise SetupError(f"the {role} is empty; give a path or a URL")
        protocol, separator, rest = text.partition("://")
        if not separator or protocol in ("file", "local"):
            return cls("file", os.path.abspath(Path(rest or text).expanduser()))  # noqa: PTH100
        if re.search(CREDENTIALS_IN_URL, text):
            raise SetupError("a URL must not hold credentials or a query; set them in the environment")
        if protocol in ("s3", "s3a"):
            return cls("s3", rest.rstrip("/"), Access.from_environment(role))
        try:
            fsspec.get_filesystem_class(protocol)
        except (ValueError, ImportError) as error:
            raise SetupError(f"cannot use {protocol}:// URLs: {error}") from None
        return cls(protocol, rest.rstrip("/"))

    @property
    def url(self) -> str:
        return self.path if self.is_local else f"{self.protocol}://{self.path}"

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0])

    @property
    def resolved(self) -> Self:
        """With links followed."""
        return replace(self, path=os.path.realpath(self.path)) if self.is_local else self

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return filesystem(self.protocol, self.access)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> Self:
        if {"", ".", ".."} & set(key.split("/")):
            raise StorageError(f"{key!r} is not a plain path under {self}")
        return replace(self, path=f"{self.path.rstrip('/')}/{key}")

    def key_under(self, root: "Location") -> str | None:
        """The path from `root` down to here, or None if this is not under it."""
        prefix = root.path.rstrip("/") + "/"
        same_store = (self.protocol, self.access.endpoint_url) == (root.protocol, root.access.endpoint_url)
        return self.path.removeprefix(prefix) if same_store and self.path.startswith(prefix) else None

    def read(self) -> bytes:
        return request("read", self.url, lambda: self.fs.cat_file(self.url))

    def read_if_present(self) -> bytes | None:
        with suppress(MissingError):
            return self.read()
        return None

    def read_range(self, start: int, stop: int) -> bytes:
        """Bytes [start, stop); fewer if the file ends first."""
        return request("read", self.url, lambda: self.fs.cat_file(self.url, start=start, end=stop))

    def read_tail(self, size: int) -> bytes:
        """The last `size` bytes; fewer if the file is shorter."""
        return request("read", self.url, lambda: self.fs.cat_file(self.url, start=-size))

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Many (start, stop) ranges, in the order given, with neighbours merged into one request."""
        spans: list[list[int]] = []
        span_of = {}
        for start, stop in sorted(set(ranges)):
            if not spans or start - spans[-1][1] > _MERGE_GAP or stop - spans[-1][0] > _MERGE_LIMIT:
                spans.append([start, stop])
            spans[-1][1] = max(spans[-1][1], stop)
            span_of[start, stop] = len(spans) - 1
        fetched = self.each(lambda span: memoryview(self.read_range(*span)), spans)

        def cut(start: int, stop: int) -> memoryview:
            index = span_of[start, stop]
            return fetched[index][start - spans[index][0] : stop - spans[index][0]]

        return [cut(*wanted) for wanted in ranges]

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map requests to this store: side by side if it is remote, in turn where threads only cost."""
        return [function(item) for item in items] if self.is_local else concurrently(function, items)

    def write(self, *parts: bytes) -> None:
        """Replace the content: atomically, in one request, and so that it outlasts a power cut."""
        request("write", self.url, lambda: self._put(parts, exclusive=False))

    def write_stream(self, parts: Iterable[bytes]) -> None:
        self.write(*parts)

    def create(self, content: bytes) -> bool:
        """Write only if nothing is here yet, and say whether that was so."""

        def attempt() -> bool:
            try:
                self._put([content], exclusive=True)
            except OSError as error:
                if already_exists(error) and self.fs.isfile(self.url):
                    return False
                raise
            return True

        # A write whose answer was lost is tried again, and then meets itself.
        return request("write", self.url, attempt) or self.read_if_present() == content

    def _put(self, parts: Sequence[bytes], *, exclusive: bool) -> None:
        if self.is_local:
            local.write(Path(self.path), parts, exclusive=exclusive)
            return
        one_request = {"chunksize": 1 << 30} if self.protocol == "s3" else {}
        mode = "create" if exclusive else "overwrite"
        self.fs.pipe_file(self.url, b"".join(parts), mode=mode, **one_request)

    def delete(self) -> None:
        with suppress(MissingError):
            request("delete", self.url, lambda: self.fs.rm_file(self.url))

    def delete_tree(self) -> None:
        if self.is_local:
            with suppress(MissingError):
                request("delete", self.url, lambda: shutil.rmtree(self.path))
        else:  # one by one: some S3-compatible stores refuse bulk deletes
            concurrently(lambda entry: entry.location.delete(), self.entries())

    def entry(self) -> "Entry | None":
        """The file that is here, or None if there is a folder or nothing."""
        with suppress(MissingError):
            if self.is_local:
                path = Path(self.path)
                stat = request("read", self.url, lambda: path.stat() if path.is_file() else None)
                return stat and _local_entry(self, stat)
            info = request("read", self.url, lambda: self.fs.info(self.url))
            return _remote_entry(self, info) if info["type"] == "file" else None
        return None

    def entries(self, on_error: local.OnError | None = None) -> Iterator["Entry"]:
        """Every file under this folder, at any depth. A folder that does not exist is empty.

        A local subfolder that cannot be listed raises, unless `on_error` takes it.
        """
        if self.is_local:
            found = request(
                "list",
                self.url,
                lambda: list(local.walk(self.path, on_error)) if Path(self.path).is_dir() else [],
            )
            yield from (_local_entry(replace(self, path=path), stat) for path, stat in found)
            return
        root = self.fs._strip_protocol(self.url).rstrip("/") + "/"
        for name, info in request("list", self.url, lambda: self.fs.find(self.url, detail=True)).items():
            if info["type"] == "file" and name.startswith(root) and not name.endswith("/"):
                yield _remote_entry(replace(self, path=f"{self.path}/{name.removeprefix(root)}"), info)


@dataclass(frozen=True, slots=True)
class Entry:
    """A file as a listing shows it. `version` changes whenever its content does."""

    location: Location
    size: int
    version: str


def _local_entry(location: Location, stat: os.stat_result) -> Entry:
    return Entry(location, stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}")


def _remote_entry(location: Location, info: dict[str, Any]) -> Entry:
    size = info["size"] or 0
    marks = (info.get(name) for name in ("ETag", "etag", "generation", "Last-Modified", "mtime", "created"))
    mark = str(next(filter(None, marks), "")).strip('"')
    return Entry(location, size, f"{size}-{mark}")
