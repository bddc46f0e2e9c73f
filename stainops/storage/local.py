"""What an object store gives and a file system does not: atomic, lasting writes and flat listings."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"

OnError = Callable[[str, OSError], None]


def write(path: Path, parts: Sequence[bytes], *, exclusive: bool, lazily: bool) -> None:
    """Write beside `path` and rename, so that a reader sees the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        if not lazily:
            _sync(partial)
        if exclusive:
            path.hardlink_to(partial)
        else:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def settle(folder: str) -> None:
    """Wait until every file under `folder` is on the disk, and remove those that a killed writer left."""
    for name, _ in walk(folder):
        if name.endswith(PARTIAL_SUFFIX):
            Path(name).unlink(missing_ok=True)
        else:
            _sync(Path(name))


def _sync(path: Path) -> None:
    with path.open("r+b", buffering=0) as file:
        os.fsync(file)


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
