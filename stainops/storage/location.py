"""`Location`, the interface through which stainops reads, writes and lists files in any kind of storage.

A location is parsed from a path, or from a URL without credentials. Listing one gives an `Entry` for each
file. The functions after the two classes move files within a store, and let a library that needs a local path
write to any store.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import fsspec

from stainops.errors import MissingError, SetupError, StorageError
from stainops.storage import local
from stainops.storage.backend import Backend, Buffer, OnError, R, Stat, T, concurrently, merge_ranges
from stainops.storage.remote import AZURE_PROTOCOLS, GOOGLE_PROTOCOLS, remote_backend
from stainops.storage.retry import request, storage_error
from stainops.storage.s3.access import Access, Role
from stainops.storage.s3.client import S3

# The three alternatives match a login before the host, a login whose password contains a slash (as half of
# all AWS secrets do), and a signed link. Azure's abfs://container@account is not a login.
CREDENTIALS_IN_URL = r"(?<!abfs)(?<!abfss)://[^/]*@|://[^/:\[]*:(?!\d+/)[^@]*@|https?://.*\?"
_EXTRA_BY_PROTOCOL = dict.fromkeys(GOOGLE_PROTOCOLS, "gcs") | dict.fromkeys(AZURE_PROTOCOLS, "azure")


@dataclass(frozen=True)
class Location:
    """The address of a file, object, folder or prefix, on a disk or in a remote store.

    A location is small, safe to use after a fork, and pickled without its credentials. Its path is always
    taken literally, never as a glob. Transient errors are retried, and any other is raised as `StorageError`.
    """

    protocol: str
    path: str
    access: Access = field(default=Access(), repr=False, compare=False)

    @classmethod
    def parse(cls, url: str | os.PathLike[str], role: Role = "source") -> Self:
        """Return the location of a path or fsspec URL. `role` selects the credentials: SOURCE's or DEST's.

        Raise `SetupError` if the URL is empty, holds credentials or has an unsupported protocol.
        """
        if not (text := os.fspath(url)):
            raise SetupError(f"the {role} is empty; give a path or a URL")
        protocol, path = _split_url(text)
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
        """The same location with symbolic links resolved, if it is local."""
        return replace(self, path=os.path.realpath(self.path)) if self.is_local else self

    @property
    def endpoint(self) -> str | None:
        """The server ("host:port") or Azure account, or None if the URL alone identifies the store.

        It never includes a login.
        """
        return request("reach", self.url, lambda: self.backend.endpoint)

    @property
    def backend(self) -> Backend:
        if self.is_local:
            return local.Disk()
        if self.protocol == "s3":
            return S3(self.access)
        return remote_backend(self.protocol, self.path)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, relative: str) -> Self:
        if {"", ".", ".."} & set(relative.split("/")):
            raise StorageError(f"{relative!r} is not a plain path under {self}")
        return replace(self, path=f"{self.path.rstrip('/')}/{relative}")

    def path_under(self, root: "Location") -> str | None:
        """Return this location's path relative to `root`, or None if it is not under `root`."""
        prefix = root.path.rstrip("/") + "/"
        inside = self.path.startswith(prefix) and self.shares_store_with(root)
        return self.path.removeprefix(prefix) if inside else None

    def shares_store_with(self, other: "Location") -> bool:
        """Return whether both locations have the same protocol and the same server or account."""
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
        """Return the file's bytes from `start` up to `stop`, or fewer if the file ends first."""
        if stop <= start:
            return b""
        return request("read", self.url, lambda: self.backend.read(self.path, start, stop))

    def read_tail(self, size: int) -> bytes:
        """Return the last `size` bytes of the file, or fewer if the file is shorter."""
        return request("read", self.url, lambda: self.backend.read(self.path, -size)) if size else b""

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Return the bytes of each (start, stop) range, in order. Nearby ranges share one request."""
        spans, cuts = merge_ranges(ranges)
        fetched = self.each(lambda span: memoryview(self.read_range(*span)), spans)
        return [fetched[index][cut] for index, cut in cuts]

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply a function that makes requests to this store to each item, and return the results in order.

        The calls are concurrent for a remote store, and sequential for a disk, where threads only add
        overhead.
        """
        return [function(item) for item in items] if self.is_local else concurrently(function, items)

    def write(self, *parts: Buffer) -> None:
        """Replace the file's content with the parts, atomically, durably and in one request."""
        request("write", self.url, lambda: self.backend.write(self.path, parts, exclusive=False))

    def write_stream(self, chunks: Iterable[Buffer]) -> None:
        """Replace the file's content atomically with chunks that need not fit in memory together.

        If iterating over `chunks` raises, the file is unchanged.
        """
        try:
            self.backend.write_stream(self.path, chunks)
        except OSError as error:
            raise storage_error("write", self.url, error) from None

    def create(self, content: bytes) -> bool:
        """Write the file only if it does not exist yet, and return whether it now holds `content`."""

        def attempt() -> bool:
            try:
                self.backend.write(self.path, [content], exclusive=True)
            except FileExistsError:
                if not self.entry():  # The error came from a parent that is a file and not a folder.
                    raise
                return False
            return True

        # If the response to a successful write is lost, the retry finds our own content there.
        return request("write", self.url, attempt) or self.read_if_present() == content

    def delete(self) -> None:
        """Delete the file, if it exists."""
        with suppress(MissingError):
            request("delete", self.url, lambda: self.backend.delete(self.path))

    def delete_tree(self) -> None:
        """Delete the folder and everything under it, if it exists."""
        if self.is_local:
            with suppress(MissingError):
                request("delete", self.url, lambda: shutil.rmtree(self.path))
        else:  # Objects are deleted one by one, because some S3-compatible stores refuse bulk deletes.
            concurrently(lambda entry: entry.location.delete(), self.entries())

    def free_bytes(self) -> int | None:
        """Return the free space on the disk that holds or will hold this path, or None for a remote store."""
        return request("measure", self.url, lambda: local.free_bytes(self.path)) if self.is_local else None

    def entry(self) -> "Entry | None":
        """Return the file's metadata, or None if the path is a folder or does not exist."""
        with suppress(MissingError):
            stat = request("read", self.url, lambda: self.backend.stat(self.path))
            return self._entry(stat) if stat else None
        return None

    def entries(self, on_error: OnError | None = None, *, deep: bool = True) -> Iterator["Entry"]:
        """Yield the files in this folder, at any depth if `deep`. A missing folder counts as empty.

        A local subfolder that cannot be listed raises, unless `on_error` is given, which is called with its
        path and the error.
        """
        files = self.backend.files
        found = request("list", self.url, lambda: list(files(self.path, deep=deep, on_error=on_error)))
        yield from map(self._entry, found)

    def _entry(self, stat: Stat) -> "Entry":
        return Entry(replace(self, path=stat.path), stat.size, stat.version, stat.checksum, stat.ctime)


@dataclass(frozen=True, slots=True)
class Entry:
    """A file's location, size in bytes and version, as a listing reports them."""

    location: Location
    size: int
    version: str
    """A token that changes whenever the file's content does, and may also change when it does not."""
    listed_checksum: str | None = field(default=None, compare=False)
    """The file's checksum, if the listing included it at no extra cost."""
    ctime: int = field(default=0, compare=False)
    """A local file's change time in ns, or 0. A copy or a rename can preserve `version`, but not this."""

    def checksum(self) -> str | None:
        """Return the checksum of the whole file as "kind:value", or None if the store keeps none.

        Equal checksums mean equal content. Checksums of different kinds cannot be compared. The call is free
        on GCS and Azure, costs one request on S3, and reads the whole file on a disk.
        """
        file = self.location
        return self.listed_checksum or request("read", file.url, lambda: file.backend.checksum(file.path))


def move_file(file: Location, target: Location) -> None:
    """Move a file within its store, replacing `target`. Repeating a finished move does nothing."""
    if _is_same_place(file, target):
        return
    if entry := file.entry():
        _move(entry, target)
    elif not target.entry():
        raise MissingError(f"cannot move {file}: it does not exist")


def move_tree(folder: Location, target: Location) -> None:
    """Move every file under a folder to the same relative path under `target`, keeping other files there.

    If the move is interrupted, each file is whole in one place or both, and a second call finishes it.
    """
    if _is_same_place(folder, target):
        return
    if target.path_under(folder) or folder.path_under(target):
        raise StorageError(f"cannot move {folder} to {target}: one is inside the other")
    with suppress(MissingError):
        if _rename(folder, target):
            return
    folder.each(lambda entry: _move(entry, target / str(entry.location.path_under(folder))), folder.entries())
    if folder.is_local:
        folder.delete_tree()


@contextmanager
def local_staging_path(target: Location) -> Iterator[Path]:
    """Yield a temporary local path for a library to write to.

    If the block succeeds, that file atomically replaces `target`, in any kind of storage.
    """
    folder = Path(target.path).parent if target.is_local else Path(tempfile.gettempdir())
    try:
        if target.is_local:
            with local.atomic_path(Path(target.path)) as partial:
                yield partial
                local.sync(partial)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                yield (partial := Path(scratch, f"file{local.PARTIAL_SUFFIX}"))
                with partial.open("rb") as file:
                    target.write_stream(iter(lambda: file.read(4 << 20), b""))
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error} in {folder}") from None


def remove_partial_files(target: Location) -> None:
    """Delete what killed writers of this file have left on a disk. An object store keeps no such files."""
    if target.is_local:
        request("delete", target.url, lambda: local.remove_partials(Path(target.path)))


def _split_url(text: str) -> tuple[str, str]:
    """Return the protocol and the path of a URL. A local path is made absolute, with the protocol "file"."""
    protocol, separator, rest = text.partition("://")
    if not separator or protocol in ("file", "local"):
        return "file", os.path.abspath(Path(rest or text).expanduser())  # noqa: PTH100
    if re.search(CREDENTIALS_IN_URL, text):
        raise SetupError("a URL must not hold credentials or a query; set them in the environment")
    if protocol in ("s3", "s3a"):
        return "s3", rest.rstrip("/")
    try:
        fsspec.get_filesystem_class("az" if protocol in AZURE_PROTOCOLS else protocol)
    except (ValueError, ImportError) as error:
        extra = _EXTRA_BY_PROTOCOL.get(protocol)
        advice = f"install the extra `stainops[{extra}]`" if extra else error
        raise SetupError(f"cannot use {protocol}:// URLs: {advice}") from None
    return protocol, rest.rstrip("/")


def _is_same_place(place: Location, target: Location) -> bool:
    """Return whether a move's two ends are the same. Raise if they are in different stores."""
    if not place.shares_store_with(target):
        raise StorageError(f"cannot move {place} to {target}, which is in another store")
    return place.resolved == target.resolved


def _rename(place: Location, target: Location) -> bool:
    """Move a local file or folder in one step, and return whether that was possible."""
    return place.is_local and request("move", place.url, lambda: local.rename(place.path, target.path))


def _move(entry: Entry, target: Location) -> None:
    """Rename a file if possible, and otherwise copy it and delete the original."""
    if not _rename(file := entry.location, target):
        request("move", file.url, lambda: file.backend.copy(file.path, target.path, entry.size))
        file.delete()
