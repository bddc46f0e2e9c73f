"""Files on a disk that appear whole or not at all, and outlast a power cut."""

import errno
import fcntl
import hashlib
import io
import mmap
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stainops.storage.backend import Buffer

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
    return f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}-"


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
