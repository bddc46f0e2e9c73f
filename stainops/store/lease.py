"""One writer at a time, on storage that offers nothing but "create if absent".

Leases are numbered files, and the highest number holds. Its holder rewrites it as a heartbeat. A
contender takes the next number once the lease is released, its process is known to be dead, or it has
watched the heartbeat stand still. No two machines' clocks are ever compared.
"""

import logging
import math
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.storage import Location
from stainops.store.ledger import Ledger

log = logging.getLogger(__name__)

HEARTBEAT = 5.0  # seconds
SILENCE = 45.0
PATIENCE = 300.0


class _Holder(BaseModel):
    host: str
    pid: int
    pid_space: str
    beat: str

    @classmethod
    def now(cls) -> Self:
        beat = uuid.uuid4().hex
        return cls(host=socket.gethostname(), pid=os.getpid(), pid_space=_pid_space(), beat=beat)

    def known_dead(self) -> bool:
        if (self.host, self.pid_space) != (socket.gethostname(), _pid_space()):
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


class Lease:
    """A context manager that waits for a dataset's other writer, and keeps the next one out."""

    def __init__(
        self, root: Location, *, silence: float = SILENCE, patience: float = PATIENCE, wait: bool = False
    ) -> None:
        self._root = root
        self._folder = Ledger(root).leases
        self._silence = silence
        self._patience = patience
        self._wait = math.inf if wait else patience
        self.number = 0
        self.has_waited = False
        self._confirmed = 0.0
        self._stopping = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def __enter__(self) -> Self:
        deadline = time.monotonic() + self._wait
        try:
            while not self._take(self._await_vacancy(deadline) + 1):
                pass
        except StorageError as error:
            raise SetupError(str(error)) from None
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._heart.join()
        with suppress(StorageError):  # it then lapses by itself
            self._file(self.number).write(b"")

    @property
    def is_held(self) -> bool:
        """Whether the last heartbeat is too recent for another run to have taken over."""
        # The wall clock, because the monotonic one stands still while a machine is suspended.
        return abs(time.time() - self._confirmed) < self._silence / 2

    def check(self) -> None:
        """Raise if another run has taken over, as it may after this one was suspended or cut off.

        While storage cannot tell, wait: nothing may be started meanwhile.
        """
        deadline = time.monotonic() + self._patience
        while not self.is_held:
            try:
                if not self._renew():
                    raise StainopsError(f"another run took over {self._root} while this one was silent")
                return
            except StorageError as error:
                if time.monotonic() > deadline:
                    raise StorageError(f"stopping, as the lease cannot be renewed: {error}") from None
                time.sleep(min(HEARTBEAT, self._silence / 5))

    def _await_vacancy(self, deadline: float) -> int:
        seen, since = None, 0.0
        while True:
            number = latest_lease(self._root)
            try:
                holder = _Holder.model_validate_json(self._file(number).read_if_present() or b"")
            except ValidationError:  # released, or never taken
                return number
            now = time.monotonic()
            if holder.known_dead() or (holder == seen and now - since > self._silence):
                return number
            who = f"process {holder.pid} on {holder.host}"
            if now > deadline:
                raise SetupError(f"another run ({who}) is writing {self._root}; try again when it has ended")
            if not self.has_waited:
                self.has_waited = True
                log.warning("Waiting for another run on %s (%s)", self._root, who)
            if holder != seen:
                seen, since = holder, now
            time.sleep(min(1, self._silence / 10))

    def _take(self, number: int) -> bool:
        self.number, self._confirmed = number, time.time()
        if not self._file(number).create(_Holder.now().model_dump_json().encode()):
            return False
        numbers = _numbers(self._root)
        if max(numbers) > number:  # this number had been used and cleared away while we looked
            return False
        for old in set(numbers) - {number}:
            self._file(old).delete()
        return True

    def _beat(self) -> None:
        while not self._stopping.wait(min(HEARTBEAT, self._silence / 5)):
            with suppress(StorageError):
                self._renew()

    def _renew(self) -> bool:
        now = time.time()
        self._file(self.number).write(_Holder.now().model_dump_json().encode())
        held = latest_lease(self._root) == self.number
        self._confirmed = now if held else 0.0
        return held

    def _file(self, number: int) -> Location:
        return self._folder / str(number)


def latest_lease(root: Location) -> int:
    """The number of the latest lease on a dataset; 0 if there has been none."""
    return max(_numbers(root), default=0)


def _numbers(root: Location) -> list[int]:
    names = (entry.location.name for entry in Ledger(root).leases.entries())
    return [int(name) for name in names if name.isdecimal()]


def _pid_space() -> str:
    """Containers can share a host name and still not see each other's processes."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(
            Path("/proc/self/ns/pid").readlink()
        )
    return ""
