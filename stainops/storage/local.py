"""What an object store gives and a file system does not: atomic, lasting writes and flat listings."""

import errno
import fcntl
import io
import mmap
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_STAGE = 4 << 20  # bytes in one direct write

OnError = Callable[[str, OSError], None]


def write(path: Path, parts: Sequence[bytes], *, exclusive: bool = False) -> None:
    """Write beside `path` and rename, so that a reader sees the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb", buffering=0) as file:
            _write_through(file, parts)
        if exclusive:
            path.hardlink_to(partial)
        else:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_through(file: io.FileIO, parts: Sequence[bytes]) -> None:
    """Put the parts on the disk, past the page cache: filling that with shards costs up to half a run's CPU.

    A direct write takes whole, aligned pages, so the parts are staged in some and the padding is cut off.
    """
    with suppress(AttributeError, OSError):  # macOS and some file systems only have the cache
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    size = sum(map(len, parts))
    with mmap.mmap(-1, min(_whole_pages(size + 1), _STAGE), mmap.MAP_PRIVATE) as stage:
        with suppress(AttributeError, OSError):  # where there are huge pages, they save a third of the CPU
            stage.madvise(mmap.MADV_HUGEPAGE)

        def drain() -> None:
            length = _whole_pages(stage.tell())
            with memoryview(stage)[:length] as pages:
                if file.write(pages) != length:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            stage.seek(0)

        for part in parts:
            rest = memoryview(part)
            while rest := rest[stage.write(rest[: len(stage) - stage.tell()]) :]:
                drain()
        drain()
    file.truncate(size)
    os.fsync(file)


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def walk(
    folder: str, on_error: OnError | None = None, ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, os.stat_result]]:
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
                if child.name != "lost+found":  # at the top of a volume, and closed to all but root
                    yield from walk(child.path, on_error, (*ancestors, real))
            elif child.is_file():
                with suppress(FileNotFoundError):  # renamed or deleted since the scan
                    yield child.path, child.stat()
            elif child.is_symlink():  # a broken link is listed, so that it fails by name
                yield child.path, child.stat(follow_symlinks=False)
        except OSError as error:
            if on_error is None:
                raise
            on_error(child.path, error)
