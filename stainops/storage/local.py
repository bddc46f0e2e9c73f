"""A local disk or a mount.

Files on a disk that appear whole or not at all, and outlast a power cut.
"""

import errno
import fcntl
import hashlib
import io
import mmap
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stainops.digests import digest
from stainops.storage.backend import Backend, Buffer, OnError, Stat


@dataclass(frozen=True)
class Disk(Backend):
    @property
    def endpoint(self) -> None:
        return None

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        with Path(path).open("rb") as file:
            first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
            file.seek(first)
            return file.read(-1 if stop is None else max(last - first, 0))

    def write(self, path: str, parts: Sequence[Buffer], *, exclusive: bool) -> None:
        write(Path(path), parts, exclusive=exclusive)

    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        discard_partials(Path(path))
        write(Path(path), chunks)

    def copy(self, path: str, target: str, size: int) -> None:
        with Path(path).open("rb") as file:
            self.write_stream(target, iter(lambda: file.read(4 << 20), b""))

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


def rename(path: str, target: str) -> bool:
    """Move a file or a folder in one step. False if `target` is on another volume, or a folder with files."""
    Path(path).lstat()  # make no folder for what is not there
    make_folder(Path(target).parent)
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
    usage = shutil.disk_usage(next(folder for folder in (Path(path), *Path(path).parents) if folder.exists()))
    return usage.free if usage.total else None  # some mounts report no size at all


def _stat(path: str, stat: os.stat_result) -> Stat:
    return Stat(path, stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}", ctime=stat.st_ctime_ns)


def _walk(
    folder: str, on_error: OnError | None, deep: bool, ancestors: tuple[str, ...] = ()
) -> Iterator[Stat]:
    """Every file under `folder`. Links are followed, except those that lead back up.

    What cannot be looked into raises, unless `on_error` takes its path and the cause.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: child.name)
    for child in children:
        try:
            if child.is_dir():
                if deep and child.name != "lost+found":  # at the top of a volume, and closed to all but root
                    yield from _walk(child.path, on_error, deep, (*ancestors, real))
            elif child.is_file():
                with suppress(FileNotFoundError):  # renamed or deleted since the scan
                    yield _stat(child.path, child.stat())
            elif child.is_symlink():  # a broken link is listed, so that it fails by name
                yield _stat(child.path, child.stat(follow_symlinks=False))
        except OSError as error:
            if on_error is None:
                raise
            on_error(child.path, error)


PARTIAL_SUFFIX = ".partial"
_BUFFER = 4 << 20  # bytes in one direct write
_NO_LINKS = {errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}


def write(path: Path, parts: Iterable[Buffer], *, exclusive: bool = False) -> None:
    with appearing(path, exclusive=exclusive) as partial, partial.open("wb", buffering=0) as file:
        _write_through(file, parts)


@contextmanager
def appearing(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """A hidden path beside `path`. If the block ends well, the file there is renamed to `path`."""
    make_folder(path.parent)
    partial = path.with_name(f"{_prefix(path)}{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if exclusive:
            _claim(partial, path)
        else:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def discard_partials(path: Path) -> None:
    """Remove what killed writers of `path` left. It lists the folder, so it is for large files."""
    for partial in path.parent.glob(f"{_prefix(path)}*{PARTIAL_SUFFIX}"):
        partial.unlink(missing_ok=True)


def _prefix(path: Path) -> str:
    """Not the name itself, which may be as long as a name can be."""
    return f".{digest(path.name, 'sha256')[:16]}-"


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    """Put a file's bytes on the disk, or a folder's names. Some network file systems refuse the second."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.ENOENT):
            raise


def _claim(partial: Path, path: Path) -> None:
    """Give the file a name that nothing has yet."""
    try:
        path.hardlink_to(partial)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        path.touch(exist_ok=False)  # exFAT and many SMB mounts: as exclusive, but empty for a moment
        partial.replace(path)


def _write_through(file: io.FileIO, parts: Iterable[Buffer]) -> None:
    """Put the parts on the disk, past the page cache: filling that with shards costs up to half a run's CPU.

    A direct write takes whole, aligned pages, so the parts are gathered in some and the padding is cut off.
    """
    with suppress(AttributeError, OSError):  # macOS and some file systems only have the cache
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    size, bound = 0, sum(map(len, parts)) + 1 if isinstance(parts, Sequence) else _BUFFER
    with mmap.mmap(-1, min(_whole_pages(bound), _BUFFER), mmap.MAP_PRIVATE) as buffer:
        with suppress(AttributeError, OSError):  # where there are huge pages, they save a third of the CPU
            buffer.madvise(mmap.MADV_HUGEPAGE)

        def drain() -> None:
            length = _whole_pages(buffer.tell())
            with memoryview(buffer)[:length] as pages:
                if file.write(pages) != length:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            buffer.seek(0)

        for part in parts:
            rest = memoryview(part)
            size += len(rest)
            while rest := rest[buffer.write(rest[: len(buffer) - buffer.tell()]) :]:
                drain()
        drain()
    file.truncate(size)
    os.fsync(file)


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
