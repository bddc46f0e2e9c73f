"""A disk cache of slide copies that the processes of one machine share, within a size budget.

A background process, the sweeper, removes the cache once its last user has exited, even after a kill.
Processes coordinate by `flock` on folders, which the kernel releases however a process ends:

    root/                   locked briefly, to add or remove a copy
    root/users/             share-locked for life by every process that has asked for a copy
    root/sweeper/           locked by the sweeper
    root/<name>.<bytes>/    share-locked while the copy is read

The sweeper runs this file as a script, so it must import only the standard library.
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

_IN_USE_SECONDS = 3.0
"""How long after a read a copy cannot be evicted, so that two slides do not evict each other at every box."""
_KEPT_SECONDS = 600.0
"""How long after its last read a cached copy of a slide is removed, if its users are still running."""
_DISK_SHARE = 0.8

_registered_roots: set[Path] = set()


@contextmanager
def shared_copy(name: str, size: int, budget: int, fill: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a cached folder of `size` bytes, which is kept at least until the block ends.

    The first process to ask for `name` calls `fill` with the folder. Waits while copies that are in use take
    up the `budget`, in bytes. Raises `OSError` if the copy could never fit.
    """
    root = Path(tempfile.gettempdir(), f"stainops-staged-{os.getuid()}-{socket.gethostname()}")
    copy = root / f"{name}.{size}"
    with ExitStack() as locks:
        while True:
            with _lock_root(root):
                _register_user(root)
                if copy.exists() or _make_room(root, size, budget):
                    (copy / "files").mkdir(parents=True, exist_ok=True)
                    locks.enter_context(_lock(copy, LOCK_SH))
                    break
            time.sleep(0.2)
        with _lock(copy / "files", LOCK_EX):
            if not (copy / "whole").exists():
                fill(copy / "files")
                (copy / "whole").mkdir()
        locks.callback(os.utime, copy)
        yield copy / "files"


@contextmanager
def _lock(folder: Path, operation: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        flock(descriptor, operation)
        yield descriptor
    finally:
        flock(descriptor, LOCK_UN)  # Closing would not unlock it if another thread has forked meanwhile.
        os.close(descriptor)


def _is_unlocked(folder: Path) -> bool:
    with suppress(BlockingIOError), _lock(folder, LOCK_EX | LOCK_NB):
        return True
    return False


@contextmanager
def _lock_root(root: Path) -> Iterator[None]:
    """Create the root folder if needed and lock it. Raise if it belongs to another user."""
    with ExitStack() as locks:
        while True:  # An earlier run's sweeper may remove the root at any step.
            root.mkdir(mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                status = os.fstat(locks.enter_context(_lock(root, LOCK_EX)))
                if os.path.samestat(status, root.stat()):
                    break
        if status.st_uid != os.getuid():
            raise PermissionError(errno.EACCES, f"{root} belongs to another user")
        yield


def _register_user(root: Path) -> None:
    """Register this process as a user of the cached slide copies, and see that a process will clean up."""
    if root in _registered_roots and (root / "users").exists():
        return
    for name in ("users", "sweeper"):
        (root / name).mkdir(exist_ok=True)
    flock(os.open(root / "users", os.O_RDONLY), LOCK_SH)
    _registered_roots.add(root)
    if _is_unlocked(root / "sweeper"):
        _remove_idle(root, 0)  # Any copy here has outlived its sweeper, perhaps through a power cut.
        lock = os.open(root / "sweeper", os.O_RDONLY)
        flock(lock, LOCK_EX)
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [sys.executable, "-I", "-S", __file__, str(root)]
        subprocess.run(command, pass_fds=[lock], start_new_session=True, cwd="/", check=True, **silent)  # type: ignore[call-overload]
        os.close(lock)


def _make_room(root: Path, size: int, budget: int) -> bool:
    """Remove idle copies, least recently used first, and return whether `size` more bytes now fit."""
    if size == 0:
        return True
    copies = sorted(root.glob("*.*"), key=lambda copy: copy.stat().st_mtime)
    used = sum(int(copy.suffix[1:]) for copy in copies)
    room = min(budget, _DISK_SHARE * (shutil.disk_usage(root).free + used))
    if size > room:
        raise OSError(errno.ENOSPC, f"it takes {size / 1e9:.3g} GB, and there is room for {room / 1e9:.3g}")
    for copy in copies:
        if used + size > room and _remove_if_idle(copy, _IN_USE_SECONDS):
            used -= int(copy.suffix[1:])
    return used + size <= room


def _remove_idle(root: Path, seconds: float) -> None:
    for copy in root.glob("*.*"):
        _remove_if_idle(copy, seconds)


def _remove_if_idle(copy: Path, seconds: float) -> bool:
    """Remove a copy unless it is locked or was read in the last `seconds`. Return whether it was removed."""
    if not _is_unlocked(copy) or time.time() - copy.stat().st_mtime < seconds:
        return False
    # Files are truncated first, because a reader's open handle would keep their disk space in use.
    for path in list(copy.rglob("*")):
        with suppress(OSError):  # This skips folders, and links to the user's own files.
            os.close(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))
    shutil.rmtree(copy)
    return True


def _sweep(root: Path) -> None:
    """Remove stale copies periodically, and remove the whole cache once its last user has exited."""

    def remove_stale() -> None:
        while True:
            time.sleep(_KEPT_SECONDS / 10)
            with _lock_root(root):
                _remove_idle(root, _KEPT_SECONDS)

    threading.Thread(target=remove_stale, daemon=True).start()
    while True:
        with _lock(root / "users", LOCK_EX):
            pass
        with _lock_root(root):
            if _is_unlocked(root / "users"):
                shutil.rmtree(root)
                return


# The fork orphans the sweeper, so that it is not killed along with a worker's children.
if __name__ == "__main__" and os.fork() == 0:
    _sweep(Path(sys.argv[1]))
