"""A place in storage, and the few things that stainops does with one.

What users type for a place: a path, or a URL that holds no secret.

Files that come to a place from another: moved within a store, or written on a disk first.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar

import fsspec

from stainops.errors import MissingError, SetupError, StorageError
from stainops.storage import local
from stainops.storage.backend import Backend, Buffer, OnError, Stat, concurrently, merged
from stainops.storage.local import PARTIAL_SUFFIX, appearing, sync
from stainops.storage.remote import PROTOCOLS, Azure, Remote
from stainops.storage.retry import request, storage_error
from stainops.storage.s3.access import Access, Role
from stainops.storage.s3.client import S3

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Location:
    """A file, object, folder or prefix. It is small, safe after a fork, and pickles without its keys.

    A path is always taken literally, never as a glob. Passing faults are retried, and what remains
    is raised as `StorageError`.
    """

    protocol: str
    path: str
    access: Access = field(default=Access(), repr=False, compare=False)

    @classmethod
    def parse(cls, url: str | os.PathLike[str], role: Role = "source") -> Self:
        """From a path or fsspec URL. `role` selects the credentials."""
        if not (text := os.fspath(url)):
            raise SetupError(f"the {role} is empty; give a path or a URL")
        protocol, path = split_url(text)
        return cls(protocol, path, Access.from_environment(role) if protocol == "s3" else Access())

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
    def endpoint(self) -> str | None:
        """Which store this is, where the URL does not say: "host:port", or Azure's account. Never a login."""
        return request("reach", self.url, lambda: self.backend.endpoint)

    @property
    def backend(self) -> Backend:
        if self.is_local:
            return local.Disk()
        if self.protocol == "s3":
            return S3(self.access)
        kind = Azure if self.protocol in PROTOCOLS else Remote
        return kind(self.protocol, self.path.partition("/")[0])

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, key: str) -> Self:
        if {"", ".", ".."} & set(key.split("/")):
            raise StorageError(f"{key!r} is not a plain path under {self}")
        return replace(self, path=f"{self.path.rstrip('/')}/{key}")

    def key_under(self, root: "Location") -> str | None:
        """The path from `root` down to here, or None if this is not under it."""
        prefix = root.path.rstrip("/") + "/"
        inside = self.path.startswith(prefix) and self.shares_store_with(root)
        return self.path.removeprefix(prefix) if inside else None

    def shares_store_with(self, other: "Location") -> bool:
        return self.protocol == other.protocol and (
            self.backend == other.backend or self.endpoint == other.endpoint
        )

    def read(self) -> bytes:
        return request("read", self.url, lambda: self.backend.read(self.path))

    def read_if_present(self) -> bytes | None:
        with suppress(MissingError):
            return self.read()
        return None

    def read_range(self, start: int, stop: int) -> bytes:
        """Bytes [start, stop); fewer if the file ends first."""
        if stop <= start:
            return b""
        return request("read", self.url, lambda: self.backend.read(self.path, start, stop))

    def read_tail(self, size: int) -> bytes:
        """The last `size` bytes; fewer if the file is shorter."""
        return request("read", self.url, lambda: self.backend.read(self.path, -size)) if size else b""

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Many (start, stop) ranges, in the order given, with neighbours merged into one request."""
        spans, cuts = merged(ranges)
        fetched = self.each(lambda span: memoryview(self.read_range(*span)), spans)
        return [fetched[index][cut] for index, cut in cuts]

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Map requests to this store: side by side if it is remote, in turn where threads only cost."""
        return [function(item) for item in items] if self.is_local else concurrently(function, items)

    def write(self, *parts: Buffer) -> None:
        """Replace the content: atomically, in one request, and so that it outlasts a power cut."""
        request("write", self.url, lambda: self.backend.write(self.path, parts, exclusive=False))

    def write_stream(self, chunks: Iterable[Buffer]) -> None:
        """As `write`, for content that need not fit in memory. If `chunks` raises, nothing has changed."""
        try:
            self.backend.write_stream(self.path, chunks)
        except OSError as error:
            raise storage_error("write", self.url, error) from None

    def create(self, content: bytes) -> bool:
        """Write only if nothing is here yet, and say whether that was so."""

        def attempt() -> bool:
            try:
                self.backend.write(self.path, [content], exclusive=True)
            except FileExistsError:
                if not self.entry():  # a file stands where a folder above should be
                    raise
                return False
            return True

        # A write whose answer was lost is tried again, and then meets itself.
        return request("write", self.url, attempt) or self.read_if_present() == content

    def delete(self) -> None:
        with suppress(MissingError):
            request("delete", self.url, lambda: self.backend.delete(self.path))

    def delete_tree(self) -> None:
        if self.is_local:
            with suppress(MissingError):
                request("delete", self.url, lambda: shutil.rmtree(self.path))
        else:  # one by one: some S3-compatible stores refuse bulk deletes
            concurrently(lambda entry: entry.location.delete(), self.entries())

    def free_bytes(self) -> int | None:
        """The room on the disk that holds this path, or will. None for a bucket."""
        return request("measure", self.url, lambda: local.free_bytes(self.path)) if self.is_local else None

    def entry(self) -> "Entry | None":
        """The file that is here, or None if there is a folder or nothing."""
        with suppress(MissingError):
            stat = request("read", self.url, lambda: self.backend.stat(self.path))
            return self._entry(stat) if stat else None
        return None

    def entries(self, on_error: OnError | None = None, *, deep: bool = True) -> Iterator["Entry"]:
        """Every file under this folder: at any depth, if `deep`. A folder that does not exist is empty.

        A local subfolder that cannot be listed raises, unless `on_error` takes it.
        """
        files = self.backend.files
        found = request("list", self.url, lambda: list(files(self.path, deep=deep, on_error=on_error)))
        yield from map(self._entry, found)

    def _entry(self, stat: Stat) -> "Entry":
        return Entry(replace(self, path=stat.path), stat.size, stat.version, stat.checksum, stat.ctime)


@dataclass(frozen=True, slots=True)
class Entry:
    """A file as a listing shows it. `version` changes whenever its content does, and may change otherwise."""

    location: Location
    size: int
    version: str
    listed_checksum: str | None = field(default=None, compare=False)
    ctime: int = field(default=0, compare=False)
    """Of a local file. A copy or a rename can preserve the version, but not this."""

    def checksum(self) -> str | None:
        """Of the whole content, as "kind:value", or None if the store keeps none.

        Equal checksums mean equal content, and checksums of different kinds mean nothing. This is free on
        GCS and Azure, costs a request on S3, and reads a local file through.
        """
        file = self.location
        return self.listed_checksum or request("read", file.url, lambda: file.backend.checksum(file.path))


# A login before the host; one whose password has a slash, as half of all AWS secrets do; a signed link.
# Azure's abfs://container@account holds none.
CREDENTIALS_IN_URL = r"(?<!abfs)(?<!abfss)://[^/]*@|://[^/:\[]*:(?!\d+/)[^@]*@|https?://.*\?"
_EXTRAS = dict.fromkeys(("gs", "gcs"), "gcs") | dict.fromkeys(PROTOCOLS, "azure")


def split_url(text: str) -> tuple[str, str]:
    """The protocol and the path. A local path becomes absolute, under the protocol "file"."""
    protocol, separator, rest = text.partition("://")
    if not separator or protocol in ("file", "local"):
        return "file", os.path.abspath(Path(rest or text).expanduser())  # noqa: PTH100
    if re.search(CREDENTIALS_IN_URL, text):
        raise SetupError("a URL must not hold credentials or a query; set them in the environment")
    if protocol in ("s3", "s3a"):
        return "s3", rest.rstrip("/")
    try:
        fsspec.get_filesystem_class("az" if protocol in PROTOCOLS else protocol)
    except (ValueError, ImportError) as error:
        cure = f"install the extra `stainops[{_EXTRAS[protocol]}]`" if protocol in _EXTRAS else error
        raise SetupError(f"cannot use {protocol}:// URLs: {cure}") from None
    return protocol, rest.rstrip("/")


def move_file(file: Location, target: Location) -> None:
    """Replaces `target`. A move that is done may be asked for again."""
    if _stays(file, target):
        return
    if entry := file.entry():
        _move(entry, target)
    elif not target.entry():
        raise MissingError(f"cannot move {file}: it does not exist")


def move_tree(folder: Location, target: Location) -> None:
    """Move every file under a folder to the same key under `target`, whose other files stay.

    If this is cut short, each file is whole in one place or both, and a second call finishes the move.
    """
    if _stays(folder, target):
        return
    if target.key_under(folder) or folder.key_under(target):
        raise StorageError(f"cannot move {folder} to {target}: one is inside the other")
    with suppress(MissingError):
        if _rename(folder, target):
            return
    folder.each(lambda entry: _move(entry, target / str(entry.location.key_under(folder))), folder.entries())
    if folder.is_local:
        folder.delete_tree()


@contextmanager
def written_locally(target: Location) -> Iterator[Path]:
    """A path for a library to write to. If the block ends well, what is there becomes `target`, whole."""
    folder = Path(target.path).parent if target.is_local else Path(tempfile.gettempdir())
    try:
        if target.is_local:
            with appearing(Path(target.path)) as partial:
                yield partial
                sync(partial)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                yield (partial := Path(scratch, f"file{PARTIAL_SUFFIX}"))
                with partial.open("rb") as file:
                    target.write_stream(iter(lambda: file.read(4 << 20), b""))
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error} in {folder}") from None


def _stays(place: Location, target: Location) -> bool:
    if not place.shares_store_with(target):
        raise StorageError(f"cannot move {place} to {target}, which is in another store")
    return place.resolved == target.resolved


def _rename(place: Location, target: Location) -> bool:
    """Move in one step, and say whether that was possible."""
    return place.is_local and request("move", place.url, lambda: local.rename(place.path, target.path))


def _move(entry: Entry, target: Location) -> None:
    if not _rename(file := entry.location, target):
        request("move", file.url, lambda: file.backend.copy(file.path, target.path, entry.size))
        file.delete()
