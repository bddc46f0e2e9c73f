"""A local disk or a mount."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stainops.storage import atomic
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
        atomic.write(Path(path), parts, exclusive=exclusive)

    def write_stream(self, path: str, chunks: Iterable[Buffer]) -> None:
        atomic.discard_partials(Path(path))
        atomic.write(Path(path), chunks)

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
    atomic.make_folder(Path(target).parent)
    try:
        Path(path).replace(target)
    except OSError as error:
        if error.errno in (errno.EXDEV, errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    atomic.sync(Path(target).parent)
    atomic.sync(Path(path).parent)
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
