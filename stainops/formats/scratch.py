"""Local copies that the processes of a node share, within a budget, and that none of them can leave behind.

All agreement is by `flock` on folders, which the kernel releases however a process ends:

    root/                   held briefly, to add or remove a copy
    root/users/             shared by every process that has asked for a copy, for as long as it lives
    root/sweeper/           held by the sweeper, which removes the root when the last user has gone
    root/<name>.<bytes>/    shared while the copy is read

This file is also the sweeper's program, so it imports only the standard library.
"""

import errno
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock
from pathlib import Path

_IN_USE_SECONDS = 3.0  # after a read, so that two slides cannot push each other out at every box
_KEPT_SECONDS = 600.0  # after a read, in a process that lives on
_DISK_SHARE = 0.8

_joined: set[Path] = set()


@contextmanager
def copy_of(name: str, size: int, budget: int, fill: Callable[[Path], None]) -> Iterator[Path]:
    """A folder of `size` bytes, which one process of the node fills, and which lasts until the block ends.

    Waits while copies that are in use take up `budget`. Raises `OSError` if it could never fit.
    """
    root = Path(tempfile.gettempdir(), f"stainops-staged-{os.getuid()}-{socket.gethostname()}")
    copy = root / f"{name}.{size}"
    with ExitStack() as held:
        while True:
            with _locked_root(root):
                _join(root)
                if copy.exists() or _make_room(root, size, budget):
                    (copy / "files").mkdir(parents=True, exist_ok=True)
                    held.enter_context(_locked(copy, LOCK_SH))
                    break
            time.sleep(0.2)
        with _locked(copy / "files", LOCK_EX):
            if not (copy / "whole").exists():
                fill(copy / "files")
                (copy / "whole").mkdir()
        held.callback(os.utime, copy)
        yield copy / "files"


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        flock(descriptor, kind)
        yield descriptor
    finally:
        flock(descriptor, LOCK_UN)  # closing would not do if another thread has forked meanwhile
        os.close(descriptor)


def _is_free(folder: Path) -> bool:
    with suppress(BlockingIOError), _locked(folder, LOCK_EX | LOCK_NB):
        return True
    return False


@contextmanager
def _locked_root(root: Path) -> Iterator[None]:
    with ExitStack() as held:
        while True:  # an earlier run's sweeper may remove it at any step
            root.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                found = os.fstat(held.enter_context(_locked(root, LOCK_EX)))
                if os.path.samestat(found, root.stat()):
                    break
        if found.st_uid != os.getuid():
            raise PermissionError(errno.EACCES, f"{root} belongs to another user")
        yield


def _join(root: Path) -> None:
    """Count this process as a user, and see that there is a sweeper."""
    if root in _joined and (root / "users").exists():
        return
    for name in ("users", "sweeper"):
        (root / name).mkdir(exist_ok=True)
    flock(os.open(root / "users", os.O_RDONLY), LOCK_SH)
    _joined.add(root)
    if _is_free(root / "sweeper"):
        _remove_idle(root, 0)  # what is here has outlived its sweeper, perhaps through a power cut
        duty = os.open(root / "sweeper", os.O_RDONLY)
        flock(duty, LOCK_EX)
        nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [sys.executable, "-I", "-S", __file__, str(root)]
        subprocess.run(command, pass_fds=[duty], start_new_session=True, cwd="/", check=True, **nowhere)  # type: ignore[call-overload]
        os.close(duty)


def _make_room(root: Path, size: int, budget: int) -> bool:
    """Remove idle copies, the stalest first, until `size` more bytes fit."""
    if size == 0:
        return True
    copies = sorted(root.glob("*.*"), key=lambda copy: copy.stat().st_mtime)
    taken = sum(int(copy.suffix[1:]) for copy in copies)
    room = min(budget, _DISK_SHARE * (shutil.disk_usage(root).free + taken))
    if size > room:
        raise OSError(errno.ENOSPC, f"it takes {size / 1e9:.3g} GB, and there is room for {room / 1e9:.3g}")
    for copy in copies:
        if taken + size > room and _remove_if_idle(copy, _IN_USE_SECONDS):
            taken -= int(copy.suffix[1:])
    return taken + size <= room


def _remove_idle(root: Path, seconds: float) -> None:
    for copy in root.glob("*.*"):
        _remove_if_idle(copy, seconds)


def _remove_if_idle(copy: Path, seconds: float) -> bool:
    if not _is_free(copy) or time.time() - copy.stat().st_mtime < seconds:
        return False
    for path in list(copy.rglob("*")):  # emptied, or a reader's open handle would keep the space taken
        with suppress(OSError):  # a folder, or a link, which must not be followed to the user's own file
            os.close(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))
    shutil.rmtree(copy)
    return True


def _sweep(root: Path) -> None:
    def remove_stale() -> None:
        while True:
            time.sleep(_KEPT_SECONDS / 10)
            with _locked_root(root):
                _remove_idle(root, _KEPT_SECONDS)

    threading.Thread(target=remove_stale, daemon=True).start()
    while True:
        with _locked(root / "users", LOCK_EX):
            pass
        with _locked_root(root):
            if _is_free(root / "users"):
                shutil.rmtree(root)
                return


if __name__ == "__main__" and os.fork() == 0:  # as an orphan, it is not ended along with a worker's children
    _sweep(Path(sys.argv[1]))
