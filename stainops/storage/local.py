"""The backend for a local disk or a mounted file system.

A file is written under a temporary name, synced and then renamed. It therefore appears whole or not at all,
and survives a power cut.
"""

import errno
import fcntl
import hashlib
import io
import mmap
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stainops.digests import digest
from stainops.storage.backend import Backend, Buffer, OnError, Stat

PARTIAL_SUFFIX = ".partial"
"""The suffix of a temporary file that is still being written."""

_BUFFER_BYTES = 4 << 20
_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}


@dataclass(frozen=True)
class Disk(Backend):
    """The backend for local paths."""

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        with Path(path).open("rb") as file:
            first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
            file.seek(first)
            return file.read(-1 if stop is None else max(last - first, 0))

    def write(self, path: str, parts: Iterable[Buffer], *, exclusive: bool) -> None:
        with atomic_path(Path(path), exclusive=exclusive) as partial, partial.open("wb", buffering=0) as file:
            _write_direct(file, parts)

    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        # Only streamed files are large enough to justify listing the folder for what killed writers left.
        remove_partials(Path(path))
        self.write(path, chunks, exclusive=False)

    def copy(self, path: str, target: str, size: int) -> None:
        with Path(path).open("rb") as file:
            self.write_stream(target, iter(lambda: file.read(_BUFFER_BYTES), b""))

    def delete(self, path: str) -> None:
        Path(path).unlink()

    def stat(self, path: str) -> Stat | None:
        return _stat(path, Path(path).stat()) if Path(path).is_file() else None

    def checksum(self, path: str) -> str:
        with Path(path).open("rb") as file:
            return f"md5:{hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()}"

    def files(self, folder: str, *, deep: bool, on_error: OnError | None) -> Iterator[Stat]:
        if Path(folder).is_dir():
            yield from _walk(folder, on_error, deep)


@contextmanager
def atomic_path(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, and rename that file to `path` if the block succeeds.

    With `exclusive`, raise `FileExistsError` instead of replacing an existing file.
    """
    _make_folder(path.parent)
    partial = path.with_name(f"{_partial_prefix(path)}{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if exclusive:
            _link_exclusively(partial, path)
        else:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def rename(path: str, target: str) -> bool:
    """Move a file or a folder in one step, and return whether that was possible.

    It is not possible if `target` is on another volume, or is a folder that holds files.
    """
    Path(path).lstat()  # A missing file must raise before any folder is made for it.
    _make_folder(Path(target).parent)
    try:
        Path(path).replace(target)
    except OSError as error:
        if error.errno in (errno.EXDEV, errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    sync(Path(target).parent)
    sync(Path(path).parent)
    return True


def free_bytes(path: str) -> int | None:
    """Return the free space of the volume that holds `path`, which need not exist, or None if unknown."""
    usage = shutil.disk_usage(next(folder for folder in (Path(path), *Path(path).parents) if folder.exists()))
    return usage.free if usage.total else None  # Some mounts report no size at all.


def sync(path: Path) -> None:
    """Flush a file's content or a folder's entries to the disk.

    Some network file systems refuse to sync a folder, and that refusal is ignored.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.ENOENT):
            raise


def _stat(path: str, stat: os.stat_result) -> Stat:
    return Stat(path, stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}", ctime=stat.st_ctime_ns)


def _walk(
    folder: str, on_error: OnError | None, deep: bool, ancestors: tuple[str, ...] = ()
) -> Iterator[Stat]:
    """Yield the files under `folder`, following symbolic links unless they lead back to an ancestor.

    A child that cannot be read raises, unless `on_error` is given, which is called with its path and the
    error.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: child.name)
    for child in children:
        try:
            if child.is_dir():
                if deep and child.name != "lost+found":  # Only root may list this folder of a volume.
                    yield from _walk(child.path, on_error, deep, (*ancestors, real))
            elif child.is_file():
                with suppress(FileNotFoundError):  # It may have been renamed or deleted since the scan.
                    yield _stat(child.path, child.stat())
            elif child.is_symlink():  # A broken link is listed, so that its failure is reported by name.
                yield _stat(child.path, child.stat(follow_symlinks=False))
        except OSError as error:
            if on_error is None:
                raise
            on_error(child.path, error)


def is_partial(name: str) -> bool:
    """Return whether a file name is that of one of our temporary files, and not of a user's own."""
    return bool(re.fullmatch(rf"\.[0-9a-f]{{16}}-[0-9a-f]{{32}}\{PARTIAL_SUFFIX}", name))


def remove_partials(path: Path) -> None:
    """Delete the temporary files that killed writers of this file have left."""
    for partial in path.parent.glob(f"{_partial_prefix(path)}*{PARTIAL_SUFFIX}"):
        partial.unlink(missing_ok=True)


def _partial_prefix(path: Path) -> str:
    """Return the prefix of a file's temporary names. It is a hash, as the name may be of maximum length."""
    return f".{digest(path.name, 'sha256')[:16]}-"


def _make_folder(folder: Path) -> None:
    """Create a folder and its missing parents, syncing each so that it survives a power cut."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def _link_exclusively(partial: Path, path: Path) -> None:
    """Give the temporary file its final name, or raise `FileExistsError` if that name is taken."""
    try:
        path.hardlink_to(partial)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # exFAT and many SMB mounts have no hard links. This is exclusive too, but the file is briefly empty.
        path.touch(exist_ok=False)
        partial.replace(path)


def _write_direct(file: io.FileIO, parts: Iterable[Buffer]) -> None:
    """Write and sync the parts, bypassing the page cache.

    Filling the cache with shards costs up to half of a run's CPU time. Direct I/O needs whole, aligned pages,
    so the parts are copied through an aligned buffer and the padding is truncated afterwards.
    """
    with suppress(AttributeError, OSError):  # macOS and some file systems have no direct I/O.
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    size = 0
    capacity = sum(map(len, parts)) + 1 if isinstance(parts, Sequence) else _BUFFER_BYTES
    with mmap.mmap(-1, min(_round_up_to_pages(capacity), _BUFFER_BYTES), mmap.MAP_PRIVATE) as buffer:
        with suppress(AttributeError, OSError):  # Huge pages, where available, save a third of the CPU time.
            buffer.madvise(mmap.MADV_HUGEPAGE)

        def flush() -> None:
            length = _round_up_to_pages(buffer.tell())
            with memoryview(buffer)[:length] as pages:
                if file.write(pages) != length:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            buffer.seek(0)

        for part in parts:
            rest = memoryview(part)
            size += len(rest)
            while rest := rest[buffer.write(rest[: len(buffer) - buffer.tell()]) :]:
                flush()
        flush()
    file.truncate(size)
    os.fsync(file)


def _round_up_to_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
